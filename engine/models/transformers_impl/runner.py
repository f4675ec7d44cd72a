"""The runner of a model that transformers computes."""

import numpy as np
from torch import Tensor

from kvbaton.engine.kernels.interface import Backend, KvCache
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.models.runner import ModelRunner, OtherRanks
from kvbaton.engine.models.transformers_impl.replayed_model import record_steps
from kvbaton.engine.models.transformers_impl.rows import CachedModel
from kvbaton.engine.step import ForwardBatch, SamplingBatch


class TransformersRunner(ModelRunner):
    """torch's operations run between the kernels, so a step is neither compiled nor deferred."""

    def __init__(self, backend: Backend, model: CachedModel, cache: KvCache, others: OtherRanks) -> None:
        """It overwrites KV block 0."""
        super().__init__(backend, Decoder(None, [], None), cache, others, compile=False)
        self._model, self.recordings = model, []
        if isinstance(backend, NativeBackend):
            self.recordings = record_steps(model, backend)

    def _forward(self, batch: ForwardBatch, sampling: SamplingBatch) -> Tensor | None:
        sampled = sampling.rows if len(sampling.rows) else np.zeros(1, np.int32)
        size = max(len(batch.tokens), len(sampled))
        model = next((each for each in self.recordings if size <= each.size), self._model)
        logits = model.logits(batch, sampled)
        return logits if len(sampling.rows) else None
