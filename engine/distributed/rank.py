"""A rank: its weights and KV cache, the thread that runs its steps, and its side of KV transfers."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kvbaton.common import rpc
from kvbaton.common.addresses import is_loopback
from kvbaton.common.model.adapters import Adapter
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.service import log
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.distributed.loaded_model import load_model, step_limits
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kernels.capabilities import capabilities_of
from kvbaton.engine.kernels.interface import Runtime
from kvbaton.engine.kv.disk_files import DiskFiles
from kvbaton.engine.kv.rank_disk import RankDisk
from kvbaton.engine.kv.transfer_memory import CPU_PIECE_BYTES, DEVICE_PIECE_BYTES, KvCacheMemory
from kvbaton.engine.models.async_runner import AsyncModelRunner
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.planning.draft_model import draft_quantization, open_draft_model
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import StepInput, StepOutput
from kvbaton.kvtransfer.nixl import NixlAgent
from kvbaton.kvtransfer.plan import Slots
from kvbaton.kvtransfer.puller import KvPuller
from kvbaton.kvtransfer.source import KvSource
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLease, KvLocation
from kvbaton.protos.v1.types_pb2 import RankInfo

PROGRESS_SECONDS = 3.0


class Rank:
    """In a group with one rank, it runs in the group's process and implements `Ranks` by itself."""

    pipeline_depth = 1

    def __init__(
        self,
        files: ModelFiles,
        adapters: list[Adapter],
        settings: WorkerSettings,
        sizes: EngineSizes,
        process_groups: ProcessGroups,
        runtime: Runtime,
    ) -> None:
        self.sizes, shard = sizes, process_groups.shard
        disk_files = DiskFiles(Path(settings.kv_disk), settings.kv_disk_size) if settings.kv_disk else None
        backend = runtime.backend(step_limits(sizes, settings.max_sequences))
        self._model = model = load_model(
            Checkpoint(files.weights()), backend, sizes, process_groups, adapters
        )
        self._draft_model = None
        if shard.is_sampler and (draft := open_draft_model(settings)):
            backend = backend.for_another_model(draft_quantization(settings, capabilities_of(backend.name)))
            alone = ProcessGroups(Shard(draft.config, drafts_for=shard.group_cache))
            self._draft_model = load_model(Checkpoint(draft.weights()), backend, sizes, alone)
        self._last_token_id = files.config.vocabulary - 1
        runtime.init_thread()

        self._thread = ThreadPoolExecutor(1, "step", runtime.init_thread)
        # It waits for an async runner's outputs. With any other runner it never starts.
        self._output_thread = ThreadPoolExecutor(1, "output", runtime.init_thread)
        for each in filter(None, (model, self._draft_model)):
            progress = _progress_logger(shard.is_sampler)
            self._thread.submit(each.runner.warm_up, sizes.block_size, progress).result()

        on_cpu = settings.device == "cpu"
        copy_thread = ThreadPoolExecutor(1, "copy", runtime.init_thread)

        def memory(thread: ThreadPoolExecutor | None) -> KvCacheMemory:
            piece_bytes = CPU_PIECE_BYTES if on_cpu else DEVICE_PIECE_BYTES
            return KvCacheMemory(model.cache, shard.cache, sizes.kv_dtype, thread, piece_bytes)

        self._source, self._puller = _open_transfers(memory(None if on_cpu else copy_thread), settings)
        self._disk = RankDisk(disk_files, memory(copy_thread), sizes.block_size) if disk_files else None
        self.infos = [
            RankInfo(
                pid=os.getpid(),
                stage=shard.stage,
                position=shard.tp_rank,
                threads=settings.threads or 1,
                kernels=backend.name,
                all_reduce=model.all_reduce,
                weight_bytes=model.bytes_read,
            )
        ]

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        return [self._source.add_to(server, address)]

    async def open_lease(self, lease: KvLease) -> None:
        self._source.open_lease(lease)

    def close_lease(self, lease_id: bytes) -> None:
        self._source.close_lease(lease_id)

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]:
        loop, runner = asyncio.get_running_loop(), self._model.runner
        if step.on_draft_model:
            return loop.run_in_executor(self._thread, self._run_draft_model, step)
        if isinstance(runner, AsyncModelRunner):
            started = self._thread.submit(runner.start, step)
            return loop.run_in_executor(self._output_thread, lambda: started.result()())
        return loop.run_in_executor(self._thread, runner.run, step)

    async def pull(self, location: KvLocation, part: int, tokens: range, into: Slots) -> Counter[str]:
        return await self._puller.pull(location, part, tokens, into)

    async def use_disk(self, task: DiskTask) -> list[DiskResult]:
        assert self._disk
        return [await self._disk.run(task)]

    def _run_draft_model(self, step: StepInput) -> StepOutput:
        """Its vocabulary may be padded further than the model's."""
        assert self._draft_model
        output = self._draft_model.runner.run(step)
        return replace(output, tokens=[min(token, self._last_token_id) for token in output.tokens])


def _open_transfers(memory: KvCacheMemory, s: WorkerSettings) -> tuple[KvSource, KvPuller]:
    transport = "shared_memory" if s.kv_transport == "auto" else s.kv_transport
    on_one_host = is_loopback(s.host) and not s.ray_address
    nixl = NixlAgent(on_one_host, s.transfer_timeout) if transport == "nixl" else None
    if nixl and s.tls_cert:
        log.warning("KV is not encrypted, because --kv-transport nixl does not use TLS")
    source = KvSource(memory, transport, s.transfer_timeout, nixl)
    return source, KvPuller(memory, transport, s.transfer_timeout, rpc.Dialer(s.credentials()), nixl)


def _progress_logger(enabled: bool) -> Callable[[int, int], None]:
    last = -PROGRESS_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal last
        if enabled and time.monotonic() - last >= PROGRESS_SECONDS:
            last = time.monotonic()
            log.info("Compiling: %d of %d shapes are ready", done, total)

    return report
