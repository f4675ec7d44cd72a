"""The executors, which start a group's ranks as local processes or as Ray actors."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from kvbaton.common.addresses import advertised, local_address
from kvbaton.common.service import announce_ready, run_until_signalled, set_up_logging
from kvbaton.common.settings import ServiceSettings, WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.distributed.executor import Executor, PlanGroupFn, RankProcess
from kvbaton.engine.planning.group_plan import GroupPlan
from kvbaton.launch.private_ray import private_ray, require_ray
from kvbaton.launch.service_forks import RANK_MODULES, ServiceForkServer
from kvbaton.launch.service_process import ServiceProcess

Launched = tuple[GroupPlan, list[RankProcess]]


def executor_for(settings: WorkerSettings) -> Executor | None:
    """None for a single local rank, which runs in the group's own process."""
    if settings.on_ray:
        require_ray()
        return RayExecutor(settings)
    return (
        LocalExecutor(settings, ServiceForkServer.start(RANK_MODULES))
        if settings.tp * settings.pp > 1
        else None
    )


@dataclass(frozen=True)
class LocalExecutor:
    settings: WorkerSettings
    fork_server: ServiceForkServer

    @asynccontextmanager
    async def launch(self, plan: PlanGroupFn) -> AsyncIterator[Launched]:
        s = self.settings
        group_plan = plan([this_host(cores=s.cores, devices=s.devices)])
        (advertised_host, _) = advertised(s.host, 0, s.advertise_address)
        main = partial(run_rank, ServiceSettings.without_env(**s.subset(ServiceSettings)))
        ranks: list[ServiceProcess] = []
        try:
            with closing(self.fork_server):
                for index in range(len(group_plan.placements)):
                    ranks.append(await ServiceProcess.fork(f"rank {index}", self.fork_server, "rank", main))
            addresses = await asyncio.gather(*(rank.address() for rank in ranks))
            yield (
                group_plan,
                [
                    RankProcess(local_address(a), advertised_host, r.wait)
                    for a, r in zip(addresses, ranks, strict=True)
                ],
            )
        finally:
            for rank in ranks:
                # SIGKILL, because a rank has nothing to clean up and may be frozen.
                rank.send_signal(signal.SIGKILL)
            await asyncio.gather(*(rank.wait() for rank in ranks))


def run_rank(settings: ServiceSettings) -> None:
    from kvbaton.engine.distributed.rank_server import serve_rank

    set_up_logging("rank", settings.log_level, settings.log_format)
    # It ignores SIGTERM, because its group needs it in order to drain.
    run_until_signalled(serve_rank(settings, announce_ready), lambda: True)


@dataclass(frozen=True)
class RayExecutor:
    settings: WorkerSettings

    @asynccontextmanager
    async def launch(self, plan: PlanGroupFn) -> AsyncIterator[Launched]:
        s = self.settings
        async with AsyncExitStack() as stack:
            address = s.ray_address
            if address is None:
                address = await stack.enter_async_context(private_ray(s.tp * s.pp))
            # Imported late, because Ray reads the variables that private_ray sets when it is imported.
            from kvbaton.launch import ray_cluster

            stack.enter_context(ray_cluster.connected(address))
            yield await stack.enter_async_context(ray_cluster.rank_actors(s, plan))
