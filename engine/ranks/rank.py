"""A rank: its weights and cache, the thread that runs its steps, and its ends of KV transfers."""

import asyncio
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from kvbaton.common import rpc
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.kernels.interface import CacheShape
from kvbaton.engine.kernels.select import cpu_backend
from kvbaton.engine.kv_memory import CacheMemory
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.ranks.team import Team
from kvbaton.engine.runner import Runner
from kvbaton.engine.scheduler import max_draws
from kvbaton.engine.sizing import Sizes
from kvbaton.engine.step import Ints, Sampled, Step
from kvbaton.kvtransfer.puller import Puller
from kvbaton.kvtransfer.source import Source
from kvbaton.protos.v1.transfer_pb2 import Holder, Offer
from kvbaton.protos.v1.types_pb2 import RankInfo


class Rank:
    """Alone, it is also all the `Ranks` of its group, and runs in the group's own process."""

    depth = 1

    def __init__(self, files: ModelFiles, settings: WorkerSettings, sizes: Sizes, team: Team) -> None:
        shard, head_size, threads = team.shard, files.config.head_size, settings.threads or 1
        max_rows = max(settings.max_batch_tokens, max_draws(settings.max_sequences))
        backend = cpu_backend(settings.kernels, threads, max_rows, settings.quantization == "int8")
        collective, checkpoint = team.collective(backend), Checkpoint(files.weights())
        loader = Loader(shard, checkpoint, backend, getattr(torch, sizes.dtype), collective)
        decoder = loader.decoder(sizes.context)
        own_threads = threads if backend.name == "torch" else 1  # or torch's pool spins beside ours
        torch.set_num_threads(own_threads)

        slots, kv_dtype = sizes.blocks * sizes.block_size, getattr(torch, sizes.kv_dtype)
        cache = backend.kv_cache(
            CacheShape(len(shard.layers), len(shard.kv_heads), head_size, slots, kv_dtype)
        )
        compile = collective is None or collective.compilable
        self._runner = Runner(backend, decoder, cache, team, shard.samples, compile)
        self._thread = ThreadPoolExecutor(1, "step", torch.set_num_threads, (own_threads,))

        memory = CacheMemory(cache, shard.kv, sizes.kv_dtype, head_size, slots)
        transport = "shared_memory" if settings.kv_transport == "auto" else settings.kv_transport
        self._source = Source(memory, transport, settings.transfer_timeout)
        self._puller = Puller(memory, transport, settings.transfer_timeout, settings.credentials())
        self.infos = [
            RankInfo(
                pid=os.getpid(),
                stage=shard.stage,
                position=shard.position,
                threads=threads,
                kernels=backend.name,
                all_reduce=collective.name if collective else "",
                weight_bytes=checkpoint.bytes_read,
            )
        ]

    def holders(self, server: rpc.Server, address: str) -> list[Holder]:
        return [self._source.add_to(server, address)]

    def run(self, step: Step) -> asyncio.Future[Sampled]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self._runner.run, step)

    async def pull(self, offer: Offer, tokens: range, into: Ints) -> Counter[str]:
        return await self._puller.pull(offer, tokens, into)
