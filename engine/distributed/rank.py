"""A rank: its weights and KV cache, the thread that runs its steps, and its side of KV transfers."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from kvbaton.common import rpc
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import log
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.core.step_builder import max_samples
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kernels.interface import Backend, CacheShape, Runtime, StepLimits
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kv.transfer_memory import KvCacheMemory
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import Ints, StepInput, StepOutput
from kvbaton.kvtransfer.puller import KvPuller
from kvbaton.kvtransfer.source import KvSource
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation
from kvbaton.protos.v1.types_pb2 import RankInfo

PROGRESS_SECONDS = 3.0


class Rank:
    """In a group with one rank, it runs in the group's process and implements `Ranks` by itself."""

    pipeline_depth = 1

    def __init__(
        self,
        files: ModelFiles,
        settings: WorkerSettings,
        sizes: EngineSizes,
        process_groups: ProcessGroups,
        runtime: Runtime,
    ) -> None:
        self.sizes, shard, head_size = sizes, process_groups.shard, files.config.head_size
        sequences = settings.max_sequences
        backend = runtime.backend(
            StepLimits(sizes.max_batch_tokens, max_samples(sequences), sequences, sizes.max_model_len)
        )
        communicator, checkpoint = process_groups.communicator(backend), Checkpoint(files.weights())
        dtype = getattr(torch, sizes.dtype)
        with _shared_weights(backend, checkpoint, shard, settings, dtype) as already_packed:
            loader = Loader(shard, checkpoint, backend, dtype, communicator, shapes_only=already_packed)
            decoder = loader.decoder(sizes.max_model_len)
        runtime.init_thread()

        slots, kv_dtype = sizes.num_blocks * sizes.block_size, getattr(torch, sizes.kv_dtype)
        heads = len(shard.kv_heads), head_size
        cache = backend.kv_cache(
            CacheShape(len(shard.layers), *heads, slots, kv_dtype, sizes.block_size, shard.queries_per_kv)
        )
        self._runner = ModelRunner(
            backend,
            decoder,
            cache,
            process_groups,
            shard.is_sampler,
            compile=communicator is None or communicator.compilable,
            defer=shard.layout.ranks == 1,
        )
        self._thread = ThreadPoolExecutor(1, "step", runtime.init_thread)
        self._thread.submit(
            self._runner.warm_up, sizes.block_size, _progress_logger(shard.is_sampler)
        ).result()

        copy_thread = None if settings.device == "cpu" else ThreadPoolExecutor(1, "copy", runtime.init_thread)
        memory = KvCacheMemory(cache, shard.kv, sizes.kv_dtype, head_size, slots, copy_thread)
        transport = "shared_memory" if settings.kv_transport == "auto" else settings.kv_transport
        self._source = KvSource(memory, transport, settings.transfer_timeout)
        self._puller = KvPuller(
            memory, transport, settings.transfer_timeout, rpc.Dialer(settings.credentials())
        )
        self.infos = [
            RankInfo(
                pid=os.getpid(),
                stage=shard.stage,
                position=shard.tp_rank,
                threads=settings.threads or 1,
                kernels=backend.name,
                all_reduce=communicator.name if communicator else "",
                weight_bytes=checkpoint.bytes_read,
            )
        ]

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        return [self._source.add_to(server, address)]

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self._runner.run, step)

    async def pull(self, location: KvLocation, tokens: range, into: Ints) -> Counter[str]:
        return await self._puller.pull(location, tokens, into)


@contextmanager
def _shared_weights(
    backend: Backend, checkpoint: Checkpoint, shard: Shard, settings: WorkerSettings, dtype: torch.dtype
) -> Iterator[bool]:
    """Load the weights inside it. Yields whether this host has them packed already."""
    if not isinstance(backend, NativeBackend):
        yield False
        return
    description = repr((checkpoint.version, shard, dtype, settings.quantization))
    shared = backend.share_weights(description, shard.parameters * dtype.itemsize)
    yield shared.was_complete
    shared.finish()


def _progress_logger(enabled: bool) -> Callable[[int, int], None]:
    last = -PROGRESS_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal last
        if enabled and time.monotonic() - last >= PROGRESS_SECONDS:
            last = time.monotonic()
            log.info("Compiling: %d of %d shapes are ready", done, total)

    return report
