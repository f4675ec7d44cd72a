"""Builds a decoder from a checkpoint that has transformers' tensor names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.common.model_config import ModelConfig
from kvbaton.engine.kernels.interface import Attention, Backend, Matrix, Norm
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.decoder import Decoder, Layer
from kvbaton.engine.models.rope import rotation_table


@dataclass(frozen=True)
class Loader:
    config: ModelConfig
    checkpoint: Checkpoint
    backend: Backend
    dtype: torch.dtype

    def decoder(self, context: int) -> Decoder:
        c = self.config
        rotation = rotation_table(c.rope, c.head_size, context)
        layers = [self._layer(index, rotation) for index in range(c.layers)]
        embedding = self._table("model.embed_tokens")
        head = embedding if c.tied_embeddings else self._table("lm_head")
        return Decoder(embedding, layers, self._norm("model.norm", c.hidden), head)

    def _layer(self, index: int, rotation: Tensor) -> Layer:
        c, backend = self.config, self.backend
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        q_width, kv_width = c.query_heads * c.head_size, c.kv_heads * c.head_size
        widths = {f"{attn}.q_proj": q_width, f"{attn}.k_proj": kv_width, f"{attn}.v_proj": kv_width}
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", c.hidden),
            qkv=backend.matrix(
                torch.cat([self._weight(name, width, c.hidden) for name, width in widths.items()]),
                torch.cat([self._bias(name, width) for name, width in widths.items()])
                if c.qkv_bias
                else None,
            ),
            attention=Attention(
                layer=index,
                head_starts=tuple(range(0, c.query_heads + 1, c.query_heads // c.kv_heads)),
                rotation=rotation,
                window=c.windows[index],
                q_norm=self._norm(f"{attn}.q_norm", c.head_size) if c.qk_norm else None,
                k_norm=self._norm(f"{attn}.k_norm", c.head_size) if c.qk_norm else None,
            ),
            output=backend.matrix(
                self._weight(f"{attn}.o_proj", c.hidden, q_width),
                self._bias(f"{attn}.o_proj", c.hidden) if c.output_bias else None,
            ),
            mlp_norm=self._norm(f"{layer}.post_attention_layernorm", c.hidden),
            gate_up=backend.gated_matrix(
                self._weight(f"{mlp}.gate_proj", c.intermediate, c.hidden),
                self._weight(f"{mlp}.up_proj", c.intermediate, c.hidden),
            ),
            down=backend.matrix(self._weight(f"{mlp}.down_proj", c.hidden, c.intermediate)),
        )

    def _table(self, name: str) -> Matrix:
        return self.backend.matrix(self._weight(name, self.config.vocabulary, self.config.hidden))

    def _weight(self, name: str, outputs: int, inputs: int) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", (outputs, inputs), self.dtype)

    def _bias(self, name: str, width: int) -> Tensor:
        return self.checkpoint.read(f"{name}.bias", (width,), torch.float32)

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(
            self.checkpoint.read(f"{name}.weight", (width,), torch.float32).clone(), self.config.norm_eps
        )
