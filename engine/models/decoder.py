"""The one model definition, for every family and back end."""

from dataclasses import dataclass

from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, KvCache, Matrix, Norm
from kvbaton.engine.step import Batch


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    def forward(self, cache: KvCache, hidden: Tensor, batch: Batch) -> Tensor:
        for layer in self.layers:  # hidden: [rows, hidden size]
            qkv = layer.qkv.project(hidden, layer.attention_norm)  # [rows, (query + 2 KV heads) * head size]
            attended = cache.attend(qkv, layer.attention, batch)  # [rows, query heads * head size]
            hidden = layer.output.add_to(hidden, attended)
            activated = layer.gate_up.project(hidden, layer.mlp_norm)  # [rows, intermediate size]
            hidden = layer.down.add_to(hidden, activated)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.project(hidden, self.final_norm)  # [rows, vocabulary]
