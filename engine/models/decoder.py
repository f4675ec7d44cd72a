"""The one model definition, for every family, back end and layout."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvbaton.engine.kernels.interface import AttentionSpec, KvCache, Linear, RmsNorm
from kvbaton.engine.step import ForwardBatch, Ints

AddTo = Callable[
    [Tensor, Tensor, ForwardBatch], Tensor
]  # (residual, x, batch) -> residual + a projection of x


@dataclass(frozen=True)
class DenseMlp:
    norm: RmsNorm
    gate_up: Linear
    add_down_proj: AddTo

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch) -> Tensor:
        activated = self.gate_up.project(x, self.norm, batch=batch)  # [rows, intermediate size]
        return self.add_down_proj(residual, activated, batch)


@dataclass(frozen=True)
class Layer:
    attention_norm: RmsNorm
    qkv: Linear
    attention: AttentionSpec
    add_o_proj: AddTo
    add_feed_forward: AddTo  # a dense MLP or a mixture of experts, with its norm


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of a model, which may be all of it."""

    embed: Callable[[Ints], Tensor] | None  # None except on the first stage
    layers: list[Layer]
    lm_head: Callable[[Tensor], Tensor] | None  # last stage only: hidden states to [rows, vocabulary]

    def forward(self, cache: KvCache, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        for layer in self.layers:  # hidden: [rows, hidden size]
            qkv = layer.qkv.project(
                hidden, layer.attention_norm, batch=batch
            )  # [rows, all heads * head size]
            attended = cache.attend(qkv, layer.attention, batch)  # [rows, query heads * head size]
            hidden = layer.add_o_proj(hidden, attended, batch)
            hidden = layer.add_feed_forward(hidden, hidden, batch)
        return hidden
