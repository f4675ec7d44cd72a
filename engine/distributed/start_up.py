"""Starts a group's ranks in phases: compare installs, join process groups, measure a step, load weights."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import FromLauncher, WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.core_table import open_rows
from kvbaton.engine.devices.detect import host_id
from kvbaton.engine.distributed.executor import RankProcess
from kvbaton.engine.distributed.install import describe_install, mismatch
from kvbaton.engine.distributed.rank_client import RankClient
from kvbaton.engine.distributed.remote_ranks import RemoteRanks
from kvbaton.engine.planning.group_plan import DeviceMemory, GroupPlan
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.protos.v1.rank_pb2 import Join, LoadShard, Prepare, RankCommand, RankResult

LOAD_SECONDS = 3600
# Until it has loaded, a rank may be silent for this long or for --start-timeout. A device's runtime holds the
# GIL while it starts, and a TPU's waits there for the whole slice.
LOADING_SILENCE_SECONDS = 60
_HUB_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")  # for a node that must fetch the model


def own_settings(settings: WorkerSettings, group_plan: GroupPlan, rank: int) -> WorkerSettings:
    """The group's settings, with one rank's cores, threads and device."""
    share, table = group_plan.placements[rank].share, settings.from_launcher.core_table
    overrides = {
        "cores": host.format_ranges(share.cores),
        "threads": share.threads,
        "from_launcher": FromLauncher(core_table=table and table.split(",")[rank]),
        "device": group_plan.kind,
    }
    return settings.model_copy(update=overrides)


def inherited_variables(ours: Mapping[str, str], collective_interface: str | None) -> dict[str, str]:
    """What a group passes to its ranks. Those on Ray have their node's environment, and not the group's."""
    inherited = {k: v for k, v in ours.items() if k in _HUB_VARIABLES or k.startswith(("NCCL_", "HCCL_"))}
    if collective_interface:  # without the equals sign, they would take it for a prefix
        inherited |= dict.fromkeys(("NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"), f"={collective_interface}")
    return inherited


def bind_to_cores(settings: WorkerSettings) -> None:
    """Takes one rank's settings. If it lends and borrows, its Python may run on any core near its memory."""
    nearby = [cpu for cores in open_rows(settings.from_launcher.core_table) for cpu in cores.nearby_cpus]
    os.sched_setaffinity(0, nearby or host.allowed_cores(settings.cores))


@asynccontextmanager
async def start_ranks(
    group_plan: GroupPlan,
    processes: list[RankProcess],
    files: ModelFiles,
    fingerprint: Mapping[str, str],
    settings: WorkerSettings,
) -> AsyncIterator[RemoteRanks]:
    """If a rank dies or freezes, the body of the `with` block is cancelled and the cause is raised."""
    placements, silence = group_plan.placements, max(LOADING_SILENCE_SECONDS, settings.start_timeout)
    clients = [
        RankClient(f"Rank {i} on {placement.node}", p, settings.credentials(), silence)
        for i, (placement, p) in enumerate(zip(placements, processes, strict=True))
    ]
    async with asyncio.TaskGroup() as tasks:
        streams = [tasks.create_task(client.run(clients)) for client in clients]
        start_up = _StartUp(clients, group_plan, settings)
        await start_up.compare_installs(files, fingerprint)
        on_devices = await start_up.join()
        measured = await start_up.measure() if on_devices else None
        yield await start_up.load(group_plan.sizes_for_free_memory(measured, files.config, settings))
        for stream in streams:
            stream.cancel()


class _StartUp:
    def __init__(self, clients: list[RankClient], group_plan: GroupPlan, settings: WorkerSettings) -> None:
        self._clients, self._settings = clients, settings
        self._plan, self._placements = group_plan, group_plan.placements

    async def compare_installs(self, files: ModelFiles, fingerprint: Mapping[str, str]) -> None:
        interface = self._settings.collective_interface or os.environ.get("GLOO_SOCKET_IFNAME")
        settings = self._settings.model_copy(
            update={"model": str(files.folder), "revision": files.commit, "collective_interface": interface}
        )
        inherited = inherited_variables(os.environ, self._settings.collective_interface)
        checked_hosts, commands = {host_id()}, []
        for rank, placement in enumerate(self._placements):
            prepare = Prepare(
                settings=own_settings(settings, self._plan, rank).model_dump_json(),
                environment=inherited | {k: v for k, v in placement.environment.items() if v is not None},
                unset=[name for name, value in placement.environment.items() if value is None],
                repository=files.repository or "",
                check_weights=placement.node.hardware.host_id not in checked_hosts,
                host=placement.node.address,
            )
            checked_hosts.add(placement.node.hardware.host_id)
            commands.append(RankCommand(prepare=prepare))
        prepared = [o.prepared for o in await self._call_all(commands, LOAD_SECONDS, "fetch the model")]
        ours, first = describe_install() | dict(fingerprint), prepared[0].install
        for client, theirs in zip(self._clients, prepared, strict=True):
            problem = mismatch(client.name, theirs.install, "its group's process", ours)
            if problem := problem or mismatch(client.name, theirs.install, "rank 0", first):
                raise KvbatonError(problem)

    async def join(self) -> bool:
        """Returns whether the ranks' devices have memory of their own."""
        placements = self._placements
        joins = [
            Join(
                stage=placement.stage,
                rank_index=i,
                ordinal=placement.ordinal,
                local_rank=placement.local_rank,
                local_size=placement.local_size,
            )
            for i, placement in enumerate(placements)
        ]
        fix = " If the hosts reach each other on another network, set --collective-interface."
        results = await self._call_all(
            [RankCommand(join=j) for j in joins], self._settings.start_timeout, "reach its peers", fix
        )
        for client, placement, result in zip(self._clients, placements, results, strict=True):
            stage = [i for i, s in enumerate(placements) if s.stage == placement.stage]
            seen = result.joined.rank_indices
            if sorted(seen) != stage or seen != results[stage[0]].joined.rank_indices:
                message = f"{client.name} sees its stage in the order {seen}, unlike its peers among {stage}."
                raise KvbatonError(message, Code.INTERNAL)
        return all(result.joined.HasField("free_memory") for result in results)

    async def measure(self) -> DeviceMemory:
        """Returns the worst of any rank."""
        commands = [RankCommand(measure=LoadShard(**asdict(self._plan.sizes))) for _ in self._clients]
        measured = [each.measured for each in await self._call_all(commands, LOAD_SECONDS, "measure a step")]
        return DeviceMemory(min(each.free for each in measured), max(each.step for each in measured))

    async def load(self, sizes: EngineSizes) -> RemoteRanks:
        hosts = (client.process.advertised_host for client in self._clients)
        commands = [RankCommand(load=LoadShard(**asdict(sizes), advertised_host=name)) for name in hosts]
        loaded = [
            result.loaded for result in await self._call_all(commands, LOAD_SECONDS, "load its weights")
        ]
        for client, placement, each in zip(self._clients, self._placements, loaded, strict=True):
            each.info.node = str(placement.node)
            client.name = f"{client.name} (pid {each.info.pid})"
            client.watchdog.feed()
            client.watchdog.seconds = self._settings.liveness_timeout
        return RemoteRanks(zip(self._clients, loaded, strict=True), sizes)

    async def _call_all(
        self, commands: list[RankCommand], seconds: float, what: str, fix: str = ""
    ) -> list[RankResult]:
        futures = [client.call(command) for client, command in zip(self._clients, commands, strict=True)]
        await asyncio.wait(futures, timeout=seconds)
        for client, future in zip(self._clients, futures, strict=True):
            if not future.done():
                raise KvbatonError(f"{client.name} did not {what} in {seconds:g} s.{fix}", Code.UNAVAILABLE)
        return [future.result() for future in futures]
