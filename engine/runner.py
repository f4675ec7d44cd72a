"""Runs a step on a device. It keeps no state but the KV cache."""

from functools import partial

import torch

from kvbaton.engine.kernels.interface import Backend, KvCache
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.step import Sampled, Step


class Runner:
    def __init__(self, backend: Backend, decoder: Decoder, cache: KvCache) -> None:
        self._backend, self._decoder = backend, decoder
        self._layers = backend.compile(partial(decoder.forward, cache))

    def run(self, step: Step) -> Sampled:
        hidden = self._layers(self._decoder.embedding.lookup(step.batch.tokens), step.batch)
        if not len(step.draws.rows):
            return Sampled([], [])
        logits = self._decoder.logits(hidden.index_select(0, torch.from_numpy(step.draws.rows)))
        return self._backend.sample(logits, step.draws)
