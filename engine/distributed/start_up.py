"""Brings a group's ranks up in three checked phases: compare, join, load."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.detect import host_id
from kvbaton.engine.devices.hardware import Kind
from kvbaton.engine.devices.placement import RankPlacement
from kvbaton.engine.distributed.executor import RankProcess
from kvbaton.engine.distributed.install import describe_install, mismatch
from kvbaton.engine.distributed.rank_client import RankClient
from kvbaton.engine.distributed.remote_ranks import RemoteRanks
from kvbaton.engine.planning.group_plan import GroupPlan
from kvbaton.engine.planning.sizing import Sizes
from kvbaton.protos.v1.rank_pb2 import Join, LoadShard, Order, Outcome, Prepare

LOAD_SECONDS = 3600
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")  # for a node that must fetch the model


def own_settings(settings: WorkerSettings, seat: RankPlacement, kind: Kind) -> WorkerSettings:
    own = {"cores": host.format_ranges(seat.share.cores), "threads": seat.share.threads, "device": kind}
    return settings.model_copy(update=own)


@asynccontextmanager
async def start_ranks(
    group_plan: GroupPlan,
    processes: list[RankProcess],
    files: ModelFiles,
    fingerprint: Mapping[str, str],
    settings: WorkerSettings,
) -> AsyncIterator[RemoteRanks]:
    """If a rank dies or freezes, the body is cancelled and the cause is raised."""
    placements = group_plan.placements
    members = [
        RankClient(f"Rank {i} on {seat.node}", p, settings.credentials())
        for i, (seat, p) in enumerate(zip(placements, processes, strict=True))
    ]
    async with asyncio.TaskGroup() as tasks:
        streams = [tasks.create_task(member.run(members)) for member in members]
        start_up = _StartUp(members, group_plan, settings)
        await start_up.compare(files, fingerprint)
        free_memory = await start_up.join()
        yield await start_up.load(group_plan.sizes_within(free_memory, files.config, settings))
        for stream in streams:
            stream.cancel()


class _StartUp:
    def __init__(self, members: list[RankClient], group_plan: GroupPlan, settings: WorkerSettings) -> None:
        self._members, self._settings = members, settings
        self._placements, self._kind = group_plan.placements, group_plan.kind

    async def compare(self, files: ModelFiles, fingerprint: Mapping[str, str]) -> None:
        interface = self._settings.collective_interface or os.environ.get("GLOO_SOCKET_IFNAME")
        settings = self._settings.model_copy(
            update={"model": str(files.folder), "collective_interface": interface}
        )
        inherited = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}
        checked_hosts, orders = {host_id()}, []
        for seat in self._placements:
            prepare = Prepare(
                settings=own_settings(settings, seat, self._kind).model_dump_json(),
                environment=inherited | {k: v for k, v in seat.environment.items() if v is not None},
                unset=[name for name, value in seat.environment.items() if value is None],
                repository=files.repository or "",
                check_weights=seat.node.hardware.host_id not in checked_hosts,
                host=seat.node.address,
            )
            checked_hosts.add(seat.node.hardware.host_id)
            orders.append(Order(prepare=prepare))
        prepared = [o.prepared for o in await self._ask(orders, LOAD_SECONDS, "fetch the model")]
        ours, first = describe_install() | dict(fingerprint), prepared[0].install
        for member, theirs in zip(self._members, prepared, strict=True):
            problem = mismatch(member.name, theirs.install, "its group's process", ours)
            if problem := problem or mismatch(member.name, theirs.install, "rank 0", first):
                raise KvbatonError(problem)

    async def join(self) -> int | None:
        """Returns the least memory that a device has free."""
        placements = self._placements
        joins = [
            Join(
                stage=seat.stage,
                seat=i,
                ordinal=seat.ordinal,
                local_rank=seat.local_rank,
                local_size=seat.local_size,
            )
            for i, seat in enumerate(placements)
        ]
        fix = " If the hosts reach each other on another network, set --collective-interface."
        outcomes = await self._ask(
            [Order(join=j) for j in joins], self._settings.start_timeout, "reach its peers", fix
        )
        for member, seat, outcome in zip(self._members, placements, outcomes, strict=True):
            stage, seen = [i for i, s in enumerate(placements) if s.stage == seat.stage], outcome.joined.seats
            if sorted(seen) != stage or seen != outcomes[stage[0]].joined.seats:
                message = f"{member.name} sees its stage in the order {seen}, unlike its peers among {stage}."
                raise KvbatonError(message, Code.INTERNAL)
        return min((o.joined.free_memory for o in outcomes if o.joined.HasField("free_memory")), default=None)

    async def load(self, sizes: Sizes) -> RemoteRanks:
        hosts = (member.process.advertised_host for member in self._members)
        orders = [Order(load=LoadShard(**asdict(sizes), advertised_host=name)) for name in hosts]
        loaded = [outcome.loaded for outcome in await self._ask(orders, LOAD_SECONDS, "load its weights")]
        for member, seat, each in zip(self._members, self._placements, loaded, strict=True):
            each.info.node = str(seat.node)
            member.name = f"{member.name} (pid {each.info.pid})"
            member.watchdog.feed()
            member.watchdog.seconds = self._settings.liveness_timeout
        return RemoteRanks(zip(self._members, loaded, strict=True), sizes)

    async def _ask(self, orders: list[Order], seconds: float, what: str, fix: str = "") -> list[Outcome]:
        outcomes = [member.ask(order) for member, order in zip(self._members, orders, strict=True)]
        await asyncio.wait(outcomes, timeout=seconds)
        for member, outcome in zip(self._members, outcomes, strict=True):
            if not outcome.done():
                raise KvbatonError(f"{member.name} did not {what} in {seconds:g} s.{fix}", Code.UNAVAILABLE)
        return [outcome.result() for outcome in outcomes]
