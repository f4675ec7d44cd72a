"""The one model definition, for every family, back end and layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from kvbaton.engine.kernels.interface import KvCache
from kvbaton.engine.step import ForwardBatch, Ints

# Each takes the residual stream, and returns it with its own output added. It may overwrite its input.
MixerBlock = Callable[[Tensor, KvCache, ForwardBatch], Tensor]
FeedForwardBlock = Callable[[Tensor, ForwardBatch], Tensor]
LayerEnd = Callable[[Tensor, Tensor, ForwardBatch], Tensor]  # It also takes the stage's input.


def skip(hidden: Tensor, *_: object) -> Tensor:
    """In place of any of the three."""
    return hidden


@dataclass(frozen=True)
class SeparableMixer:
    """A mixer that can also store its KV and do no more. It may then be run on any chunk's last rows."""

    forward: MixerBlock
    store: MixerBlock  # It needs a `StoringCache`, and adds nothing to the residual stream.

    def __call__(self, hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        return self.forward(hidden, cache, batch)


@dataclass(frozen=True)
class Layer:
    mixer: MixerBlock
    feed_forward: FeedForwardBlock
    end: LayerEnd = skip
    stores: bool = False  # whether its mixer writes KV or a state


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of a model, which may be all of it."""

    embed: Callable[[Ints], Tensor] | None  # None except on the first stage
    layers: list[Layer]
    lm_head: Callable[[Tensor], Tensor] | None  # last stage only: hidden states to [rows, vocabulary]
    hidden_size: int = 0  # last stage only
    first_hidden: Callable[[Tensor], Tensor] = lambda inputs: inputs  # leaves out any per-layer embeddings

    def forward(self, cache: KvCache, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        hidden = self.first_hidden(inputs)  # [rows, hidden size]
        for layer in self.layers:
            hidden = layer.mixer(hidden, cache, batch)
            hidden = layer.feed_forward(hidden, batch)
            hidden = layer.end(hidden, inputs, batch)
        return hidden

    def split(self) -> tuple[list[Layer], list[Layer]]:
        """The layers up to the last write to the cache, and the rest, which only sampled rows need."""
        count = max((index + 1 for index, layer in enumerate(self.layers) if layer.stores), default=0)
        if not count:
            return [], self.layers
        *before, last = self.layers[:count]
        mixer = last.mixer
        storing, rest = (mixer.store, mixer.forward) if isinstance(mixer, SeparableMixer) else (mixer, skip)
        return [*before, Layer(storing, skip)], [replace(last, mixer=rest), *self.layers[count:]]
