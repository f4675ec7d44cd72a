"""Samples the groups' load, and keeps the pools' wanted sizes current. Every router sees the same load."""

import asyncio
from collections.abc import Callable
from statistics import fmean

from prometheus_client import CollectorRegistry, Gauge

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


class ScalingAdvisor:
    def __init__(
        self,
        settings: RoutingSettings,
        registry: WorkerRegistry,
        metrics: CollectorRegistry,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._registry, self._clock = settings, registry, clock
        self._prefill: list[Demand] = []
        self._decode: list[Demand] = []
        groups = Gauge("kvbaton_groups", "Groups in service", ["role"], registry=metrics)
        groups.labels("prefill").set_function(lambda: self.prefill().ready)
        groups.labels("decode").set_function(lambda: self.decode().ready)
        wanted = Gauge("kvbaton_wanted_groups", "Groups that the load calls for", ["role"], registry=metrics)
        wanted.labels("prefill").set_function(lambda: self.prefill().wanted)
        wanted.labels("decode").set_function(lambda: self.decode().wanted)

    def prefill(self) -> PoolStatus:
        ready = len(self._registry.prefill.ready)
        return PoolStatus(ready=ready, wanted=wanted_groups(self._prefill, ready, 0))

    def decode(self) -> PoolStatus:
        ready = len(self._registry.decode.ready)
        return PoolStatus(ready=ready, wanted=wanted_groups(self._decode, ready, 1))

    async def run(self) -> None:
        s, groups = self._settings, self._registry.groups
        while True:
            started, before = self._clock(), {id: g.load.prompt_seconds for id, g in groups.items()}
            backlog, filled = [], []
            for _ in range(SAMPLES):
                await asyncio.sleep(s.scaling_window / SAMPLES)
                ours = [group for group in groups.values() if not group.problem]
                backlog.append(sum(group.backlog for group in ours))
                filled.append(sum(fullness(group.info, group.load, s.tpot_target) for group in ours))
            spent = sum(g.load.prompt_seconds - before[id] for id, g in groups.items() if id in before)
            prefill = prefill_demand(spent / (self._clock() - started), fmean(backlog), s.ttft_target)
            self._prefill = [*self._prefill, prefill][-SHRINK_AFTER:]
            self._decode = [*self._decode, decode_demand(fmean(filled))][-SHRINK_AFTER:]
