"""Gemma's per-layer embeddings: a small input for each layer, which that layer gates and adds to its output.

It is the sum of the token's row in a second table of embeddings, and of a projection of its usual embedding.
Every rank has the whole of these small matrices. The table is split as the vocabulary is.
"""

from dataclasses import dataclass

from kvbaton.common.model.feed_forward import GatedActivation
from kvbaton.common.model.matrices import MatrixSlice, count_parameters, whole_matrix

TABLE_NAME = "model.embed_tokens_per_layer"


@dataclass(frozen=True)
class PerLayerInput:
    hidden: int
    size: int
    activation: GatedActivation

    def from_embedding(self, layer: int, layers: int) -> MatrixSlice:
        """The layer's rows of one matrix that is outside the layers."""
        whole = whole_matrix("model.per_layer_model_projection", layers * self.size, self.hidden)
        return whole._replace(rows=range(layer * self.size, (layer + 1) * self.size))

    @property
    def matrices(self) -> list[MatrixSlice]:
        gate = whole_matrix("per_layer_input_gate", self.size, self.hidden)
        return [gate, whole_matrix("per_layer_projection", self.hidden, self.size)]

    @property
    def parameters(self) -> int:
        return count_parameters([*self.matrices, self.from_embedding(0, 1)])
