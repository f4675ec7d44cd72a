"""What a layer of Gemma 4 does after its feed-forward block: it adds its per-layer input, and scales the sum.

With per-layer inputs, a row of the stage's input is the token's embedding and then its per-layer embeddings.
"""

from dataclasses import replace

from torch import Tensor

from kvbaton.common.model.layers import LayerSpec
from kvbaton.common.model.per_layer_input import PerLayerInput
from kvbaton.engine.models.decoder import LayerEnd, skip
from kvbaton.engine.models.weight_loader import LayerLoader, WeightLoader
from kvbaton.engine.step import ForwardBatch


def load(spec: LayerSpec, loader: LayerLoader, outer: WeightLoader) -> LayerEnd:
    """`outer` reads the tensors that are outside the layers."""
    add_input = _per_layer_input(spec.per_layer_input, loader, outer) if spec.per_layer_input else skip
    scalar = float(loader.small(spec.scalar_name, (1,))) if spec.scalar_name else 1
    if scalar == 1:
        return add_input

    def forward(hidden: Tensor, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        """It is scaled in place. `scale` would keep a buffer for each layer's factor."""
        hidden = add_input(hidden, inputs, batch)
        return loader.backend.add_scaled(hidden, hidden, scalar - 1, None)

    return forward


def _per_layer_input(spec: PerLayerInput, loader: LayerLoader, outer: WeightLoader) -> LayerEnd:
    backend, part = loader.backend, spec.from_embedding(loader.index, len(loader.shard.config.layers))
    from_embedding = backend.matrix(outer.weights(part))
    gate, down = (loader.linear([each]) for each in spec.matrices)
    # The projection is divided by sqrt(hidden size) before its norm, which changes only what eps weighs.
    norm = outer.norm("model.per_layer_projection_norm", spec.size)
    norm, after = (
        replace(norm, eps=norm.eps * spec.hidden),
        loader.norm("post_per_layer_input_norm", spec.hidden),
    )
    own_columns = range(spec.hidden + part.rows.start, spec.hidden + part.rows.stop)
    factor = loader.rounded(spec.size**0.5) * 0.5**0.5

    def forward(hidden: Tensor, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        embedding = backend.join_columns("embedding", (inputs, range(spec.hidden)))
        looked_up = backend.scale(backend.join_columns("per-layer embedding", (inputs, own_columns)), factor)
        own = backend.add_scaled(looked_up, from_embedding.project(embedding), 0.5**0.5, norm)
        gated = backend.gate(own, gate.project(hidden, batch=batch), spec.activation)
        return backend.add_scaled(hidden, down.project(gated, batch=batch), 1, after)

    return forward
