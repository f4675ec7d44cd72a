"""A rank: its weights and cache, the thread that runs its steps, and its ends of KV transfers."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.kernels.interface import CacheShape
from kvbaton.engine.kernels.select import cpu_backend
from kvbaton.engine.kv_memory import CacheMemory
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.runner import Runner
from kvbaton.engine.scheduler import max_draws
from kvbaton.engine.sizing import Sizes
from kvbaton.engine.step import Ints, Sampled, Step
from kvbaton.kvtransfer.plan import Part
from kvbaton.kvtransfer.puller import Puller
from kvbaton.kvtransfer.source import Source
from kvbaton.protos.v1.transfer_pb2 import Offer


class Rank:
    depth = 1

    def __init__(self, files: ModelFiles, settings: WorkerSettings, sizes: Sizes, threads: int) -> None:
        config = files.config
        max_rows = max(settings.max_batch_tokens, max_draws(settings.max_sequences))
        backend = cpu_backend(settings.kernels, threads, max_rows)
        self.kernels = backend.name
        loader = Loader(config, Checkpoint(files.weights()), backend, getattr(torch, sizes.dtype))
        decoder = loader.decoder(sizes.context)
        torch.set_num_threads(threads if backend.name == "torch" else 1)  # or its pool spins beside ours

        slots = sizes.blocks * sizes.block_size
        shape = CacheShape(
            config.layers, config.kv_heads, config.head_size, slots, getattr(torch, sizes.kv_dtype)
        )
        cache = backend.kv_cache(shape)
        self._runner = Runner(backend, decoder, cache)
        self._thread = ThreadPoolExecutor(1, "step")

        part = Part(range(config.layers), range(config.kv_heads))
        memory = CacheMemory(cache, part, sizes.kv_dtype, config.head_size, slots)
        shared_memory = settings.kv_transport == "auto"
        self.source = Source(memory, shared_memory, settings.transfer_timeout)
        self._puller = Puller(memory, shared_memory, settings.transfer_timeout)

    def run(self, step: Step) -> asyncio.Future[Sampled]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self._runner.run, step)

    async def pull(self, offer: Offer, tokens: range, into: Ints) -> Counter[str]:
        return await self._puller.pull(offer, tokens, into)
