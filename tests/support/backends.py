"""Back ends, and an engine without services, for tests below the mesh."""

from dataclasses import dataclass, field

import torch

from kvbaton.common.job import Job, Sampling
from kvbaton.common.model_files import ModelFiles
from kvbaton.engine.batching import build_step
from kvbaton.engine.block_pool import BlockPool
from kvbaton.engine.kernels.interface import CacheShape
from kvbaton.engine.kernels.native.abi import usable_variants
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.sharding import Shard
from kvbaton.engine.ranks.team import Team
from kvbaton.engine.runner import Runner
from kvbaton.engine.scheduler import Scheduler
from kvbaton.engine.sequence import Sequence

NATIVE = usable_variants()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def make_backend(name, threads=2, int8=False):
    return (
        TorchBackend() if name == "torch" else NativeBackend(name, [None] * threads, max_rows=600, int8=int8)
    )


@dataclass
class Made:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)


class Offline:
    def __init__(self, model, kernels, dtype=torch.float32, threads=2, block_size=16, blocks=256, chunk=256):
        files, backend = ModelFiles.open(str(model)), make_backend(kernels, threads, dtype == torch.int8)
        dtype = torch.bfloat16 if dtype == torch.int8 else dtype
        c = files.config
        decoder = Loader(Shard(c), Checkpoint(files.weights()), backend, dtype).decoder(1024)
        cache = backend.kv_cache(CacheShape(c.layers, c.kv_heads, c.head_size, blocks * block_size, dtype))
        self._runner = Runner(backend, decoder, cache, Team(Shard(c)))
        self.scheduler = Scheduler(BlockPool(blocks), block_size, chunk, 64)

    def generate(self, *requests):
        """Each request is a prompt and Sampling's fields, and may add the tokens to continue from."""
        made = {}
        for prompt, options, *so_far in requests:
            job = Job(0, tuple(prompt), Sampling(**{"seed": 1, "logprobs": True} | options))
            sequence = Sequence(job, [0], [*prompt, *(so_far[0] if so_far else [])])
            made[sequence] = Made()
            self.scheduler.add(sequence)
        while chunks := self.scheduler.schedule():
            sampled = self._runner.run(build_step(chunks, self.scheduler.block_size))
            for chunk in chunks:
                self.scheduler.complete(chunk)
            drawn = [chunk.sequence for chunk in chunks if chunk.choices]
            for sequence, token, logprob in zip(drawn, sampled.tokens, sampled.logprobs, strict=True):
                sequence.tokens.append(token)
                made[sequence].token_ids.append(token)
                made[sequence].logprobs.append(logprob)
                if sequence.job.sampling.finish_reason(token, sequence.generated):
                    self.scheduler.end(sequence)
        return list(made.values())
