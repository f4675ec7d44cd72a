"""Runs one rank's part of a step. It keeps no state but the KV cache and the last step's tokens."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import Backend, KvCache, StoringCache
from kvbaton.engine.kernels.specs import CacheShape, WarmupShape
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.models.split_step import SplitStep
from kvbaton.engine.step import (
    LOGIT_ADJUSTMENT,
    SAMPLING_PARAMS,
    ForwardBatch,
    Ints,
    SampleParams,
    SamplingBatch,
    StateBatch,
    StepInput,
    StepOutput,
)


class OtherRanks(Protocol):
    """The messages among a group's ranks that are outside the model's layers."""

    def broadcast_tokens(self, tokens: Ints) -> Ints:
        """Gives every rank of a stage the tokens of the one that samples."""

    def receive(self, rows: int) -> Tensor:
        """Hidden states from the previous pipeline stage."""

    def send(self, hidden: Tensor) -> None: ...


class ModelRunner:
    def __init__(
        self,
        backend: Backend,
        decoder: Decoder,
        cache: KvCache,
        others: OtherRanks,
        is_sampler: bool = True,
        compile: bool = True,
        defer: bool = False,
    ) -> None:
        """`defer` lets the back end launch a whole step at once. The step must not involve other ranks."""
        self._deferred = backend.deferred if defer else nullcontext
        self._last_tokens: list[int] = []
        self._backend = backend
        self._decoder = decoder
        self._others = others
        self._is_sampler = is_sampler
        self._cache = cache
        compiled = backend.compile if compile else lambda layers: layers
        self._layers = compiled(partial(decoder.forward, cache))
        can_split = decoder.lm_head and isinstance(cache, StoringCache)
        self._split_step = SplitStep(backend, decoder, cache, compiled) if can_split else None

    def run(self, step: StepInput) -> StepOutput:
        """The output is empty except on the rank that samples. On return, the step's KV is in the cache."""
        batch, start_time = step.batch, time.monotonic()
        if step.pending_tokens:
            batch = step.batch_after(self._last_tokens) if self._is_sampler else batch
            batch = replace(batch, tokens=self._others.broadcast_tokens(batch.tokens))
        with self._deferred():
            output = self._sample(self._forward(self._cache.prepare(batch), step.sampling), step.sampling)
        self._last_tokens = output.tokens
        return replace(output, seconds=time.monotonic() - start_time)

    def _forward(self, batch: ForwardBatch, sampling: SamplingBatch) -> Tensor | None:
        """The logits, if this rank has any to sample from."""
        backend, embed, lm_head = self._backend, self._decoder.embed, self._decoder.lm_head
        inputs = embed(batch.tokens) if embed else backend.upload(self._others.receive(len(batch.tokens)))
        if lm_head is None:
            self._others.send(self._layers(inputs, batch).cpu())
            return None
        sampled = self._sampled_hidden(inputs, batch, sampling.rows)
        logits = None if sampled is None else lm_head(sampled)
        return logits if self._is_sampler else None

    def _sampled_hidden(self, inputs: Tensor, batch: ForwardBatch, rows: Ints) -> Tensor | None:
        if self._split_step and len(rows) < len(batch.tokens):
            return self._split_step.run(inputs, batch, rows)
        hidden = self._layers(inputs, batch)
        return self._backend.select_rows(hidden, rows) if len(rows) else None

    def warm_up(self, block_size: int, progress: Callable[[int, int], object]) -> None:
        """Every rank of a group must call this before its first step. It overwrites KV block 0."""
        warmup_shapes = self._backend.warmup_shapes()
        for done, shape in enumerate(warmup_shapes):
            progress(done, len(warmup_shapes))
            self.run_shape(shape, block_size)

    def run_shape(self, shape: WarmupShape, block_size: int) -> None:
        self.run(_warmup_step(shape, block_size, self._cache.shape))

    def _sample(self, logits: Tensor | None, sampling: SamplingBatch) -> StepOutput:
        if logits is None:
            self._backend.wait()
            return StepOutput([], [])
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


def _warmup_step(shape: WarmupShape, block_size: int, cache: CacheShape) -> StepInput:
    """One short chunk plus padding."""
    row_starts, table_starts, zero = (
        np.array(a, np.int32) for a in ([0, 1 + shape.has_prefill], [0, 1], [0])
    )
    block_tables = np.zeros((cache.tables, 1), np.int32)
    batch = ForwardBatch(zero.repeat(shape.rows), row_starts, zero, table_starts, block_tables, block_size)
    if cache.state:
        pages = np.zeros((1, cache.state.pages), np.int32)
        batch = replace(batch, states=StateBatch(pages, pages, row_starts[1:] - 1))
    if shape.is_greedy:
        params = np.array([SampleParams(temperature=0)] * shape.samples, SAMPLING_PARAMS)
        return StepInput(
            batch, SamplingBatch(zero.repeat(shape.samples), params, np.empty(0, LOGIT_ADJUSTMENT))
        )
    sample = SampleParams(temperature=1, top_p=0.5, wants_logprob=True, num_adjustments=1, mask_index=0)
    params = np.array([sample] * shape.samples, SAMPLING_PARAMS)
    return StepInput(
        batch,
        SamplingBatch(
            zero.repeat(shape.samples), params, np.array([(0, 1, 0)], LOGIT_ADJUSTMENT), (b"\1",), 1
        ),
    )
