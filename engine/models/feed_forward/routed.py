"""A mixture of experts."""

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.feed_forward import Routed
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.engine.kernels.interface import ExpertWeights, RouterSpec
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.weight_loader import LayerLoader, Norms

_UNSUPPORTED_NAMES = ("mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj")


def load(spec: Routed, norms: Norms, loader: LayerLoader) -> FeedForwardBlock:
    if any(loader.prefix + name in loader.checkpoint for name in _UNSUPPORTED_NAMES):
        raise KvbatonError(
            "The experts were saved with save_original_format=False, which is not supported. "
            "Load the model with transformers, and save it without that argument."
        )

    def read(part: MatrixSlice, expert: int) -> Weights:
        if "{}" in part.module:
            return loader.weights(part._replace(module=part.module.format(expert)))
        stack, one = (spec.experts, *part.shape), range(expert, expert + 1)
        return loader.floats(part.module, stack, one, part.rows, part.columns)[0]

    parts = spec.expert.matrices(loader.shard.tp)
    router = RouterSpec(norms.before, widen(loader.weights(spec.router)), spec.top_k, spec.renormalize)
    weights = (ExpertWeights(*(read(part, expert) for part in parts)) for expert in range(spec.experts))
    add_experts = loader.add_to_residual(
        loader.backend.experts(router, weights, spec.activation), norms.after
    )
    return lambda hidden, batch: add_experts(hidden, hidden, batch)
