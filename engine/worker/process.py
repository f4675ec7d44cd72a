"""A worker group's process: starts its ranks, then serves one role until it is told to stop."""

import asyncio
import gc
import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from kvbaton.common import rpc
from kvbaton.common.addresses import advertised, bind, join_address
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.grammars import Grammars, Vocabulary
from kvbaton.common.mesh_identity import model_id
from kvbaton.common.metrics import serve_metrics
from kvbaton.common.model.adapters import adapter_digests, check_tokenizers, open_adapters
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import digest, fingerprint
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.sandbox.process import ForkedWorkers
from kvbaton.common.service import announce_ready, log, new_id, run_until_signalled, set_up_logging
from kvbaton.common.settings import WorkerSettings
from kvbaton.common.store import open_store
from kvbaton.common.tracing import export_traces
from kvbaton.common.watchdog import HEARTBEAT_SECONDS
from kvbaton.engine.core.loop import Engine, Ranks
from kvbaton.engine.devices.core_table import RankCores, open_rows, table_id
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.hardware import Node
from kvbaton.engine.distributed.executor import Executor
from kvbaton.engine.distributed.install import import_torch, set_variables
from kvbaton.engine.distributed.start_up import bind_to_cores, own_settings, start_ranks
from kvbaton.engine.kernels.native.variants import NOT_BUILT
from kvbaton.engine.planning.draft_model import check_draft_model
from kvbaton.engine.planning.group_plan import GroupPlan, plan_group
from kvbaton.engine.planning.sizing import note_on_widening
from kvbaton.engine.sharding import Shard
from kvbaton.engine.worker.role import RoleService, WorkerContext, describe_sizes
from kvbaton.protos.v1.types_pb2 import GroupInfo


def run_worker(role: type[RoleService], settings: WorkerSettings, executor: Executor | None) -> None:
    """With no executor, the group's one rank runs in this process."""
    group_id, settings = new_id(role.name), settings.for_role(role.name)
    set_up_logging(group_id, settings.log_level, settings.log_format)
    export_traces(settings.otlp_traces_endpoint, group_id)
    settings.check_internal_exposure(settings.host)
    # A taken port fails now, not after a long load.
    bind(settings.host, settings.grpc_port, "--grpc-port").close()
    worker = Worker(group_id, role, settings)
    if executor:
        run_until_signalled(worker.serve_with_remote_ranks(executor), worker.drain)
    else:
        group_plan = worker.plan([this_host(cores=settings.cores, devices=settings.devices)])
        run_until_signalled(worker.serve(group_plan, worker.load_local_rank(group_plan)), worker.drain)


async def _report_health(server: rpc.Server, role: RoleService) -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        await server.set_serving(role.ready)


async def _report_threads(role: RoleService, ranks: list[RankCores]) -> None:
    """A resize of the pools changes how many cores each rank owns."""
    while ranks:
        if (threads := [cores.num_owned for cores in ranks]) != role.rank_threads:
            role.rank_threads = threads
            role.engine.wake()
        await asyncio.sleep(HEARTBEAT_SECONDS)


class Worker:
    def __init__(self, group_id: str, role: type[RoleService], settings: WorkerSettings) -> None:
        self._role_class, self._credentials = role, settings.credentials()
        self._role: RoleService | None = None
        self._files = ModelFiles.of(settings)
        self._adapters = adapters = open_adapters(settings, self._files.config)
        if settings.from_launcher.adapters_digest is None:  # or `serve` has, with its --chat-template
            check_tokenizers(adapters, self._files)
        # With these names, a rank finds them from any working directory.
        lora = tuple(f"{adapter.name}={adapter.source}" for adapter in adapters)
        self._settings = settings.model_copy(
            update={"draft_model": check_draft_model(self._files, settings), "lora": lora}
        )
        self._info = GroupInfo(id=group_id, role=role.kind, adapters={a.name: a.digest for a in adapters})

    def drain(self) -> bool:
        """False if the group is not serving yet, or is already draining."""
        if self._role is None or self._role.draining.is_set():
            return False
        self._role.drain()
        return True

    def plan(self, nodes: Sequence[Node]) -> GroupPlan:
        group_plan = plan_group(self._files.config, self._settings, nodes)
        group_plan.check_runtime()
        if note := note_on_widening(self._files.config, self._settings, group_plan.sized_for):
            log.warning(note)
        return group_plan

    def load_local_rank(self, group_plan: GroupPlan) -> Ranks:
        self._fingerprint()
        files, (placement,) = self._files, group_plan.placements
        settings = own_settings(self._settings, group_plan, 0)
        bind_to_cores(settings)
        set_variables(placement.environment)
        import_torch()
        from kvbaton.engine.distributed.process_groups import ProcessGroups
        from kvbaton.engine.distributed.rank import Rank
        from kvbaton.engine.distributed.step_memory import measure_memory
        from kvbaton.engine.kernels.runtimes import open_runtime

        runtime = open_runtime(settings)
        measured = measure_memory(runtime, Shard(files.config), group_plan.sizes, settings.max_sequences)
        sizes = group_plan.sizes_for_free_memory(measured, files.config, settings)
        rank = Rank(files, self._adapters, settings, sizes, ProcessGroups(Shard(files.config)), runtime)
        rank.infos[0].node = str(placement.node)
        return rank

    async def serve_with_remote_ranks(self, executor: Executor) -> None:
        async with executor.launch(self.plan) as (group_plan, processes):
            digests = self._fingerprint() | adapter_digests(self._adapters)
            async with start_ranks(group_plan, processes, self._files, digests, self._settings) as ranks:
                await self.serve(group_plan, ranks)

    async def serve(self, group_plan: GroupPlan, ranks: Ranks) -> None:
        s, config, info = self._settings, self._files.config, self._describe(group_plan, ranks)
        grammars = Sandbox[Grammars](ForkedWorkers(partial(Grammars.preloaded, Vocabulary.read(self._files))))
        engine = Engine(ranks, config.cache_for(s.tp, s.pp), s, grammars)
        await engine.warm_up()
        gc.freeze()  # otherwise a full collection walks all of torch's objects, and every answer pauses
        with (
            closing(grammars),
            serve_metrics(engine.metrics.registry, s.host, s.metrics_port) as metrics_port,
        ):
            async with (
                open_store(s.redis_url, s.mesh_name, s.mesh_token) as store,
                rpc.listen(s.host, s.grpc_port, self._credentials) as server,
                asyncio.TaskGroup() as tasks,
            ):
                name, port = advertised(s.host, server.port, s.advertise_address)
                info.address = join_address(name, port)
                info.metrics_address = join_address(name, metrics_port)
                endpoints, dialer = ranks.endpoints(server, info.address), rpc.Dialer(self._credentials)
                context = WorkerContext(info, engine, endpoints, config.vocabulary, s, dialer)
                role = self._role = self._role_class(context)
                role.add_to(server)
                await server.start(role.service)
                await server.set_serving(True)
                loops = [role.run(), engine.watch_for_hung_step(), _report_health(server, role)]
                loops.append(_report_threads(role, open_rows(s.from_launcher.core_table)))
                loops += [store.stay_registered(info)] if store else []
                running = list(map(tasks.create_task, loops))
                announce_ready(info.address)
                try:
                    await role.draining.wait()
                    await server.set_serving(False)
                    await role.wait_until_drained()
                finally:
                    if role.draining.is_set():  # the routers must know that, or they would count a crash
                        role.flush_reports()
                        await role.wait_until_reported()
                for task in running:
                    task.cancel()

    def _fingerprint(self) -> dict[str, str]:
        digests, s = fingerprint(self._files), self._settings
        for what, pinned, found in (
            ("weights", s.from_launcher.weights_digest, digests["weights"]),
            ("adapters", s.from_launcher.adapters_digest, digest(dict(self._info.adapters))),
        ):
            if pinned not in (None, found):
                fix = "Put the old ones back, or serve the new ones with `kvbaton update`."
                raise KvbatonError(
                    f"The files of the {what} have been overwritten. {fix}", Code.FAILED_PRECONDITION
                )
        self._info.model_id = model_id(self._files)
        self._info.fingerprint.update(digests)
        return digests

    def _describe(self, group_plan: GroupPlan, ranks: Ranks) -> GroupInfo:
        self._info.fingerprint["quantization"] = self._settings.quantization
        kernels = ranks.infos[0].kernels
        if kernels == "torch" and self._settings.kernels == "auto":
            log.warning(NOT_BUILT)
        self._info.MergeFrom(
            GroupInfo(
                pids=dict.fromkeys([os.getpid(), *(rank.pid for rank in ranks.infos)]),
                ranks=ranks.infos,
                device=group_plan.kind,
                kernels=kernels,
                core_table_id=table_id(self._settings.from_launcher.core_table),
            )
        )
        self._info.MergeFrom(describe_sizes(ranks.sizes, self._settings))
        return self._info
