"""Runs one rank's part of a step. It keeps no state but the KV cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import Backend, KvCache, WarmupShape
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.step import LOGIT_ADJUSTMENT, SAMPLING_PARAMS, Batch, SamplingBatch, StepInput, StepOutput


class Pipe(Protocol):
    """Carries hidden states from the stage before, and to the stage after."""

    def receive(self, rows: int) -> Tensor: ...

    def send(self, hidden: Tensor) -> None: ...


class ModelRunner:
    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        cache: KvCache,
        pipe: Pipe,
        samples: bool = True,
        compile: bool = True,
    ) -> None:
        self._backend, self._decoder, self._pipe, self._samples = backend, decoder, pipe, samples
        self._cache = cache
        layers = partial(decoder.forward, cache)
        self._layers = backend.compile(layers) if compile else layers

    def run(self, step: StepInput) -> StepOutput:
        """Empty on all ranks but the one that samples. When it returns, the step's KV is in the cache."""
        backend, embed, head = self._backend, self._decoder.embed, self._decoder.head
        batch = self._cache.prepare(step.batch)
        hidden = embed(batch.tokens) if embed else backend.upload(self._pipe.receive(len(batch.tokens)))
        hidden = self._layers(hidden, batch)
        if head is None:
            self._pipe.send(hidden.cpu())
        elif len(step.draws.rows):
            logits = head(backend.select(hidden, step.draws.rows))
            if self._samples:
                return self._sample(logits, step.draws)
        backend.wait()
        return StepOutput([], [])

    def warm_up(self, block_size: int, progress: Callable[[int, int], object]) -> None:
        """Every rank of a group must, before its first step. It overwrites the first block."""
        warmup_shapes = self._backend.warmup_shapes()
        for done, shape in enumerate(warmup_shapes):
            progress(done, len(warmup_shapes))
            self.run(_step_of(shape, block_size))

    def _sample(self, logits: Tensor, draws: SamplingBatch) -> StepOutput:
        sampled = self._backend.sample(logits, draws)
        if not draws.top:
            return sampled
        # From the drawn token's own log probability, so that it has the same one among the alternatives.
        both = self._backend.likeliest(logits, np.array(sampled.tokens, np.int32))
        ids, leads = both[:, : len(sampled.tokens), : draws.top]
        logprobs = leads + torch.tensor(sampled.logprobs)[:, None]
        return replace(
            sampled, top_ids=ids.int().flatten().tolist(), top_logprobs=logprobs.flatten().tolist()
        )


def _step_of(shape: WarmupShape, block_size: int) -> StepInput:
    """One short chunk and the rest padding, with draws that take every path through a sampler."""
    row_starts, table_starts, zero = (np.array(a, np.int32) for a in ([0, 1 + shape.prompt], [0, 1], [0]))
    batch = Batch(zero.repeat(shape.rows), row_starts, zero, table_starts, zero, block_size)
    settings = np.array([(1, 0.5, 0, 0, 0, True, 0, 1, 0)] * shape.draws, SAMPLING_PARAMS)
    return StepInput(
        batch,
        SamplingBatch(
            zero.repeat(shape.draws), settings, np.array([(0, 1, 0)], LOGIT_ADJUSTMENT), (b"\1",), 1
        ),
    )
