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
from kvbaton.engine.step import (
    LOGIT_ADJUSTMENT,
    SAMPLING_PARAMS,
    ForwardBatch,
    SampleParams,
    SamplingBatch,
    StepInput,
    StepOutput,
)


class PipelineTransport(Protocol):
    """Receives hidden states from the previous pipeline stage, and sends them to the next."""

    def receive(self, rows: int) -> Tensor: ...

    def send(self, hidden: Tensor) -> None: ...


class ModelRunner:
    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        cache: KvCache,
        pipeline: PipelineTransport,
        is_sampler: bool = True,
        compile: bool = True,
    ) -> None:
        self._backend = backend
        self._decoder = decoder
        self._pipeline = pipeline
        self._is_sampler = is_sampler
        self._cache = cache
        layers = partial(decoder.forward, cache)
        self._layers = backend.compile(layers) if compile else layers

    def run(self, step: StepInput) -> StepOutput:
        """The output is empty except on the rank that samples. On return, the step's KV is in the cache."""
        backend, embed, lm_head = self._backend, self._decoder.embed, self._decoder.lm_head
        batch = self._cache.prepare(step.batch)
        hidden = embed(batch.tokens) if embed else backend.upload(self._pipeline.receive(len(batch.tokens)))
        hidden = self._layers(hidden, batch)
        if lm_head is None:
            self._pipeline.send(hidden.cpu())
        elif len(step.sampling.rows):
            logits = lm_head(backend.select_rows(hidden, step.sampling.rows))
            if self._is_sampler:
                return self._sample(logits, step.sampling)
        backend.wait()
        return StepOutput([], [])

    def warm_up(self, block_size: int, progress: Callable[[int, int], object]) -> None:
        """Every rank of a group must call this before its first step. It overwrites KV block 0."""
        warmup_shapes = self._backend.warmup_shapes()
        for done, shape in enumerate(warmup_shapes):
            progress(done, len(warmup_shapes))
            self.run(_warmup_step(shape, block_size))

    def _sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        sampled = self._backend.sample(logits, sampling)
        if not sampling.num_top_logprobs:
            return sampled
        # Top logprobs are computed relative to the sampled token's logprob, so that this token has exactly
        # the same value when it is also among them.
        top = self._backend.top_logits(logits, np.array(sampled.tokens, np.int32))
        ids, logit_gaps = top[:, : len(sampled.tokens), : sampling.num_top_logprobs]
        logprobs = logit_gaps + torch.tensor(sampled.logprobs)[:, None]
        return replace(
            sampled, top_ids=ids.int().flatten().tolist(), top_logprobs=logprobs.flatten().tolist()
        )


def _warmup_step(shape: WarmupShape, block_size: int) -> StepInput:
    """One short chunk plus padding, with sampling parameters that use every path of a sampler."""
    row_starts, table_starts, zero = (
        np.array(a, np.int32) for a in ([0, 1 + shape.has_prefill], [0, 1], [0])
    )
    batch = ForwardBatch(zero.repeat(shape.rows), row_starts, zero, table_starts, zero, block_size)
    sample = SampleParams(temperature=1, top_p=0.5, wants_logprob=True, num_adjustments=1, mask_index=0)
    params = np.array([sample] * shape.samples, SAMPLING_PARAMS)
    return StepInput(
        batch,
        SamplingBatch(
            zero.repeat(shape.samples), params, np.array([(0, 1, 0)], LOGIT_ADJUSTMENT), (b"\1",), 1
        ),
    )
