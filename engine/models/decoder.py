"""The one model definition, for every family, back end and layout."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, KvCache, Matrix, Norm
from kvbaton.engine.step import Batch, Ints

AddTo = Callable[[Tensor, Tensor], Tensor]  # residual + a projection of x


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    add_output: AddTo
    mlp_norm: Norm
    gate_up: Matrix
    add_down: AddTo


@dataclass(frozen=True)
class Decoder:
    """One pipeline stage of a model, which may be all of it."""

    embed: Callable[[Ints], Tensor] | None  # on the first stage alone
    layers: list[Layer]
    head: Callable[[Tensor], Tensor] | None  # on the last alone: hidden states to [rows, vocabulary]

    def forward(self, cache: KvCache, hidden: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:  # hidden: [rows, hidden size]
            qkv = layer.qkv.project(hidden, layer.attention_norm)  # [rows, (query + 2 KV heads) * head size]
            attended = cache.attend(qkv, layer.attention, batch)  # [rows, query heads * head size]
            hidden = layer.add_output(hidden, attended)
            activated = layer.gate_up.project(hidden, layer.mlp_norm)  # [rows, intermediate size]
            hidden = layer.add_down(hidden, activated)
        return hidden
