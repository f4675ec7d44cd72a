"""Samples the groups' load, and keeps the pools' wanted sizes current. Every router sees the same load."""

import asyncio
import time
from statistics import fmean

from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import PoolStatus
from kvbaton.router.scaling.demand import (
    SHRINK_AFTER,
    Demand,
    decode_demand,
    fullness,
    prefill_demand,
    wanted_groups,
)
from kvbaton.router.workers.registry import WorkerRegistry

SAMPLES = 10  # in a window


class Advisor:
    def __init__(self, settings: RoutingSettings, registry: WorkerRegistry) -> None:
        self._settings, self._fleet = settings, registry
        self._prefill: list[Demand] = []
        self._decode: list[Demand] = []

    def prefill(self) -> PoolStatus:
        ready = len(self._fleet.prefill.ready)
        return PoolStatus(ready=ready, wanted=wanted_groups(self._prefill, ready, 0))

    def decode(self) -> PoolStatus:
        ready = len(self._fleet.decode.ready)
        return PoolStatus(ready=ready, wanted=wanted_groups(self._decode, ready, 1))

    async def run(self) -> None:
        s, groups = self._settings, self._fleet.groups
        while True:
            started, before = time.monotonic(), {id: g.load.prompt_seconds for id, g in groups.items()}
            backlog, filled = [], []
            for _ in range(SAMPLES):
                await asyncio.sleep(s.scaling_window / SAMPLES)
                ours = [group for group in groups.values() if not group.problem]
                backlog.append(sum(group.backlog for group in ours))
                filled.append(sum(fullness(group.info, group.load, s.tpot_target) for group in ours))
            spent = sum(g.load.prompt_seconds - before[id] for id, g in groups.items() if id in before)
            prefill = prefill_demand(spent / (time.monotonic() - started), fmean(backlog), s.ttft_target)
            self._prefill = [*self._prefill, prefill][-SHRINK_AFTER:]
            self._decode = [*self._decode, decode_demand(fmean(filled))][-SHRINK_AFTER:]
