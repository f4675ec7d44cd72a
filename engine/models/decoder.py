"""The one model definition, for every family, back end and layout."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvbaton.engine.kernels.interface import KvCache
from kvbaton.engine.step import ForwardBatch, Ints

# Each takes the residual stream, and returns it with its own output added. It may overwrite its input.
MixerBlock = Callable[[Tensor, KvCache, ForwardBatch], Tensor]
FeedForwardBlock = Callable[[Tensor, ForwardBatch], Tensor]
LayerEnd = Callable[[Tensor, Tensor, ForwardBatch], Tensor]  # It also takes the stage's input.


@dataclass(frozen=True)
class Layer:
    mixer: MixerBlock
    feed_forward: FeedForwardBlock
    end: LayerEnd = lambda hidden, inputs, batch: hidden


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of a model, which may be all of it."""

    embed: Callable[[Ints], Tensor] | None  # None except on the first stage
    layers: list[Layer]
    lm_head: Callable[[Tensor], Tensor] | None  # last stage only: hidden states to [rows, vocabulary]
    first_hidden: Callable[[Tensor], Tensor] = lambda inputs: inputs  # leaves out any per-layer embeddings

    def forward(self, cache: KvCache, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        hidden = self.first_hidden(inputs)  # [rows, hidden size]
        for layer in self.layers:
            hidden = layer.mixer(hidden, cache, batch)
            hidden = layer.feed_forward(hidden, batch)
            hidden = layer.end(hidden, inputs, batch)
        return hidden
