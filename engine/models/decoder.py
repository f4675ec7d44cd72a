"""The one model definition, for every family, back end and layout."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvbaton.engine.kernels.interface import KvCache
from kvbaton.engine.step import ForwardBatch, Ints

# Each takes the residual stream, and returns it with its own output added. It may overwrite its input.
MixerBlock = Callable[[Tensor, KvCache, ForwardBatch], Tensor]
FeedForwardBlock = Callable[[Tensor, ForwardBatch], Tensor]


@dataclass(frozen=True)
class Layer:
    mixer: MixerBlock
    feed_forward: FeedForwardBlock


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of a model, which may be all of it."""

    embed: Callable[[Ints], Tensor] | None  # None except on the first stage
    layers: list[Layer]
    lm_head: Callable[[Tensor], Tensor] | None  # last stage only: hidden states to [rows, vocabulary]

    def forward(self, cache: KvCache, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        for layer in self.layers:  # hidden: [rows, hidden size]
            hidden = layer.mixer(hidden, cache, batch)
            hidden = layer.feed_forward(hidden, batch)
        return hidden
