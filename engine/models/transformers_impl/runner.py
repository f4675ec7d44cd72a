"""The runner of a model that transformers computes."""

import numpy as np
from torch import Tensor

from kvbaton.engine.kernels.interface import Backend, KvCache
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.models.runner import ModelRunner, OtherRanks
from kvbaton.engine.models.transformers_impl.rows import CachedModel
from kvbaton.engine.step import ForwardBatch, SamplingBatch


class TransformersRunner(ModelRunner):
    """torch's operations run between the kernels, so a step is neither recorded nor deferred."""

    def __init__(self, backend: Backend, model: CachedModel, cache: KvCache, others: OtherRanks) -> None:
        super().__init__(backend, Decoder(None, [], None), cache, others, compile=False)
        self._model = model

    def _forward(self, batch: ForwardBatch, sampling: SamplingBatch) -> Tensor | None:
        if len(sampling.rows):
            return self._model.logits(batch, sampling.rows)
        self._model.logits(batch, np.zeros(1, np.int32))
        return None
