"""An MLP."""

from torch import Tensor

from kvbaton.common.model.feed_forward import Dense
from kvbaton.engine.kernels.interface import Linear
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: Dense, norms: Norms, loader: LayerLoader) -> FeedForwardBlock:
    gate_up_proj = load_gate_up(spec, loader)
    add_down_proj = loader.row_parallel(spec.matrices(loader.shard.tp)[-1], norms.after)

    def forward(hidden: Tensor, batch: ForwardBatch) -> Tensor:
        activated = gate_up_proj.project(hidden, norms.before, batch=batch)  # [rows, intermediate size]
        return add_down_proj(hidden, activated, batch)

    return forward


def load_gate_up(spec: Dense, loader: LayerLoader) -> Linear:
    *parts, _ = spec.matrices(loader.shard.tp)
    matrix = loader.backend.activated_matrix(list(map(loader.weights, parts)), spec.activation)
    return loader.with_adapters(matrix, parts)
