"""Chooses who starts a group's ranks, and is that starter on this host."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from kvbaton.common import rpc
from kvbaton.common.settings import ServiceSettings, WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.distributed.executor import Executor, Planner, RankProcess
from kvbaton.engine.planning.group_plan import GroupPlan
from kvbaton.launch.private_ray import private_ray, require_ray
from kvbaton.launch.services import Service

Launched = tuple[GroupPlan, list[RankProcess]]


def executor_for(settings: WorkerSettings) -> Executor | None:
    if settings.on_ray:
        require_ray()
        return RayExecutor(settings)
    return LocalExecutor(settings) if settings.tp * settings.pp > 1 else None


@dataclass(frozen=True)
class LocalExecutor:
    settings: WorkerSettings

    @asynccontextmanager
    async def launch(self, plan: Planner) -> AsyncIterator[Launched]:
        s = self.settings
        group_plan, (name, _) = (
            plan([this_host(cores=s.cores, devices=s.devices)]),
            rpc.advertised(s.host, 0, s.advertise_address),
        )
        bare = ServiceSettings.exactly(**s.part(ServiceSettings))
        ranks = [Service(f"rank {index}", "rank", bare) for index in range(len(group_plan.placements))]
        try:
            addresses = await asyncio.gather(*(rank.address() for rank in ranks))
            yield (
                group_plan,
                [RankProcess(rpc.from_here(a), name, r.ended) for a, r in zip(addresses, ranks, strict=True)],
            )
        finally:
            for rank in ranks:
                rank.send(signal.SIGKILL)  # they hold nothing that outlasts them, and one may be frozen
            await asyncio.gather(*(rank.ended() for rank in ranks))


@dataclass(frozen=True)
class RayExecutor:
    settings: WorkerSettings

    @asynccontextmanager
    async def launch(self, plan: Planner) -> AsyncIterator[Launched]:
        s = self.settings
        async with AsyncExitStack() as stack:
            address = s.ray_address
            if address is None:
                address = await stack.enter_async_context(private_ray(s.tp * s.pp))
            from kvbaton.launch import ray_cluster  # only now: Ray reads its variables as it is imported

            stack.enter_context(ray_cluster.connected(address))
            yield await stack.enter_async_context(ray_cluster.rank_actors(s, plan))
