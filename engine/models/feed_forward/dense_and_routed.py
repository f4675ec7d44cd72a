"""An MLP beside a mixture of experts."""

from torch import Tensor

from kvbaton.common.model.feed_forward import DenseAndRouted
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.feed_forward.dense import load_gate_up
from kvbaton.engine.models.feed_forward.routed import load_mixture
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: DenseAndRouted, norms: Norms, loader: LayerLoader) -> FeedForwardBlock:
    backend, width = loader.backend, spec.dense.hidden
    names = spec.after_dense_name, spec.before_routed_name, spec.after_routed_name
    after_dense, before_routed, after_routed = (loader.norm(name, width) for name in names)
    gate_up_proj = load_gate_up(spec.dense, loader)
    add_down_proj = loader.row_parallel(spec.dense.matrices(loader.shard.tp)[-1], after_dense)
    add_experts = loader.add_to_residual(load_mixture(spec.routed, before_routed, loader), after_routed)

    def forward(hidden: Tensor, batch: ForwardBatch) -> Tensor:
        # The zeros are copied, because an all-reduce makes its own in the same buffer.
        total = backend.join_columns("both blocks", (backend.scale(hidden, 0), range(width)))
        total = add_down_proj(total, gate_up_proj.project(hidden, norms.before, batch=batch), batch)
        return backend.add_scaled(hidden, add_experts(total, hidden, batch), 1, norms.after)

    return forward
