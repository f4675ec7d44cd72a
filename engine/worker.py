"""A worker group's process: loads the model, then serves one role until it is told to stop."""

import asyncio
import gc
import os

from kvbaton.common import host, rpc
from kvbaton.common.fingerprint import fingerprint
from kvbaton.common.metrics import serve_metrics
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import announce_ready, new_id, run_until_signalled, set_up_logging
from kvbaton.common.settings import WorkerSettings
from kvbaton.common.store import open_store
from kvbaton.engine.block_pool import BlockPool
from kvbaton.engine.engine import Engine
from kvbaton.engine.metrics import WorkerMetrics
from kvbaton.engine.rank import Rank
from kvbaton.engine.role import Group, Role
from kvbaton.engine.scheduler import Scheduler
from kvbaton.engine.sizing import plan_sizes
from kvbaton.kvtransfer import source
from kvbaton.protos.v1.types_pb2 import GroupInfo


def run_worker(role: type[Role], settings: WorkerSettings) -> None:
    group_id = new_id(role.service.rpartition(".")[2].lower())
    set_up_logging(group_id, settings.log_level)
    rpc.bind(settings.host, settings.grpc_port, "--grpc-port").close()  # before a long load, not after
    files = ModelFiles.open(settings.model)
    sizes = plan_sizes(files.config, settings, settings.memory or host.available_memory())
    os.sched_setaffinity(0, host.allowed_cores(settings.cores))
    rank = Rank(files, settings, sizes, settings.threads or host.thread_budget(len(host.usable_cores())))
    info = GroupInfo(
        id=group_id,
        role=role.kind,
        pids=[os.getpid()],
        device="cpu",
        kernels=rank.kernels,
        tp=1,
        pp=1,
        dtype=sizes.dtype,
        kv_dtype=sizes.kv_dtype,
        block_size=sizes.block_size,
        kv_blocks_total=sizes.blocks,
        max_tokens=sizes.context,
        fingerprint=fingerprint(files),
    )
    gc.freeze()  # else a full collection walks all of torch, and every stream pauses for it
    run_until_signalled(_serve(role, settings, info, rank, files.config.vocabulary))


async def _serve(
    kind: type[Role], settings: WorkerSettings, info: GroupInfo, rank: Rank, vocabulary: int
) -> None:
    pool = BlockPool(info.kv_blocks_total)
    scheduler = Scheduler(pool, info.block_size, settings.max_batch_tokens, settings.max_sequences)
    engine = Engine(scheduler, rank, WorkerMetrics(scheduler))
    with serve_metrics(engine.metrics.registry, settings.host, settings.metrics_port) as metrics_port:
        async with (
            open_store(settings.redis_url) as store,
            rpc.listen(settings.host, settings.grpc_port) as server,
            asyncio.TaskGroup() as tasks,
        ):
            name, port = rpc.advertised(settings.host, server.port, settings.advertise_address)
            info.address, info.metrics_address = (
                rpc.join_address(name, port),
                rpc.join_address(name, metrics_port),
            )
            holders = [rank.source.add_to(server, info.address)]
            role = kind(Group(info, engine, holders, vocabulary, settings.transfer_timeout))
            role.add_to(server)
            await server.start(role.service, source.SERVICE)
            await server.set_serving(True)
            tasks.create_task(engine.run(role))
            if store:
                tasks.create_task(store.stay_registered(info))
            announce_ready(info.address)
