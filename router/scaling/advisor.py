"""Samples the groups' load, and keeps the recommended size of each pool up to date.

Every router sees the same load, so all give the same advice.
"""

import asyncio
from collections.abc import Callable
from statistics import fmean

from prometheus_client import CollectorRegistry, Gauge

from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import PoolStatus
from kvbaton.router.scaling.demand import (
    WINDOWS_TO_SHRINK,
    Demand,
    decode_demand,
    decode_utilization,
    prefill_demand,
    wanted_groups,
)
from kvbaton.router.workers.registry import WorkerRegistry

SAMPLES_PER_WINDOW = 10


class ScalingAdvisor:
    def __init__(
        self,
        settings: RoutingSettings,
        registry: WorkerRegistry,
        metrics: CollectorRegistry,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._registry, self._clock = settings, registry, clock
        self._prefill_history: list[Demand] = []
        self._decode_history: list[Demand] = []
        groups = Gauge("kvbaton_groups", "Groups in service", ["role"], registry=metrics)
        groups.labels("prefill").set_function(lambda: self.prefill().ready)
        groups.labels("decode").set_function(lambda: self.decode().ready)
        wanted = Gauge("kvbaton_wanted_groups", "Groups that the load calls for", ["role"], registry=metrics)
        wanted.labels("prefill").set_function(lambda: self.prefill().wanted)
        wanted.labels("decode").set_function(lambda: self.decode().wanted)

    def prefill(self) -> PoolStatus:
        ready = len(self._registry.prefill.ready)
        return PoolStatus(ready=ready, wanted=wanted_groups(self._prefill_history, ready, 0))

    def decode(self) -> PoolStatus:
        ready = len(self._registry.decode.ready)
        return PoolStatus(ready=ready, wanted=wanted_groups(self._decode_history, ready, 1))

    async def run(self) -> None:
        settings, groups = self._settings, self._registry.groups
        while True:
            started, before = self._clock(), {id: g.load.prompt_seconds for id, g in groups.items()}
            backlog, utilization = [], []
            for _ in range(SAMPLES_PER_WINDOW):
                await asyncio.sleep(settings.scaling_window / SAMPLES_PER_WINDOW)
                usable = [group for group in groups.values() if not group.problem]
                backlog.append(sum(group.backlog for group in usable))
                utilization.append(
                    sum(decode_utilization(group.info, group.load, settings.tpot_target) for group in usable)
                )
            spent = sum(g.load.prompt_seconds - before[id] for id, g in groups.items() if id in before)
            prefill = prefill_demand(spent / (self._clock() - started), fmean(backlog), settings.ttft_target)
            decode = decode_demand(fmean(utilization))
            self._prefill_history = [*self._prefill_history, prefill][-WINDOWS_TO_SHRINK:]
            self._decode_history = [*self._decode_history, decode][-WINDOWS_TO_SHRINK:]
