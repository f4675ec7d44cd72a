"""A gated MLP."""

from torch import Tensor

from kvbaton.common.model.feed_forward import Dense
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: Dense, norms: Norms, loader: LayerLoader) -> FeedForwardBlock:
    gate, up, down = spec.matrices(loader.shard.tp)
    matrix = loader.backend.gated_matrix(loader.weights(gate), loader.weights(up), spec.activation)
    gate_up_proj = loader.with_adapters(matrix, [gate, up])
    add_down_proj = loader.row_parallel(down, norms.after)

    def forward(hidden: Tensor, batch: ForwardBatch) -> Tensor:
        activated = gate_up_proj.project(hidden, norms.before, batch=batch)  # [rows, intermediate size]
        return add_down_proj(hidden, activated, batch)

    return forward
