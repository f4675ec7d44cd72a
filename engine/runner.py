"""Runs one rank's part of a step. It keeps no state but the KV cache."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import Backend, KvCache
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.step import Sampled, Step


class Pipe(Protocol):
    """Carries hidden states from the stage before, and to the stage after."""

    def receive(self, rows: int) -> Tensor: ...

    def send(self, hidden: Tensor) -> None: ...


class Runner:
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

    def run(self, step: Step) -> Sampled:
        """Empty on all ranks but the one that samples."""
        self._cache.expect((int(step.batch.tables.max()) + 1) * step.batch.block_size)
        embed, head, tokens = self._decoder.embed, self._decoder.head, step.batch.tokens
        hidden = self._layers(embed(tokens) if embed else self._pipe.receive(len(tokens)), step.batch)
        if head is None:
            self._pipe.send(hidden)
        elif len(step.draws.rows):
            logits = head(hidden.index_select(0, torch.from_numpy(step.draws.rows)))
            if self._samples:
                return self._backend.sample(logits, step.draws)
        return Sampled([], [])
