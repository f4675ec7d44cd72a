"""Builds one rank's decoder from its slice of a checkpoint that has transformers' tensor names."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, Backend, Communicator, Matrix, Norm
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.decoder import AddTo, Decoder, Layer
from kvbaton.engine.models.parallel import InputSlice, VocabularySlice
from kvbaton.engine.models.rope import rotation_table
from kvbaton.engine.sharding import Shard


@dataclass(frozen=True)
class Loader:
    shard: Shard
    checkpoint: Checkpoint
    backend: Backend
    dtype: torch.dtype
    communicator: Communicator | None = None  # among the ranks of its stage, if it has several

    def decoder(self, context: int) -> Decoder:
        s, c = self.shard, self.shard.config
        rotation = rotation_table(c.rope, c.head_size, context)
        layers = [self._layer(index, rotation) for index in s.layers]
        tied_head = s.has_head and c.tied_embeddings
        embedding = self._table("model.embed_tokens") if s.embeds or tied_head else None
        head = self._table("lm_head") if s.has_head and not tied_head else embedding
        return Decoder(
            embedding.lookup if embedding and s.embeds else None,
            layers,
            partial(head.project, norm=self._norm("model.norm", c.hidden)) if head and s.has_head else None,
        )

    def _layer(self, index: int, rotation: Tensor) -> Layer:
        s, c = self.shard, self.shard.config
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        # Each is a projection's whole width, and this rank's channels of it.
        queries = c.query_heads * c.head_size, self._channels(s.query_heads)
        keys = c.kv_heads * c.head_size, self._channels(s.kv_heads)
        inner = c.intermediate, s.intermediate
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", c.hidden),
            qkv=self.backend.matrix(
                torch.cat([self._outputs(name, *part) for name, part in qkv.items()]),
                torch.cat([self._bias(name, *part) for name, part in qkv.items()]) if c.qkv_bias else None,
            ),
            attention=Attention(
                layer=index - s.layers.start,
                head_starts=s.head_starts,
                rotation=rotation,
                window=c.windows[index],
                q_norm=self._norm(f"{attn}.q_norm", c.head_size) if c.qk_norm else None,
                k_norm=self._norm(f"{attn}.k_norm", c.head_size) if c.qk_norm else None,
            ),
            add_output=self._inputs(f"{attn}.o_proj", *queries, bias=c.output_bias),
            mlp_norm=self._norm(f"{layer}.post_attention_layernorm", c.hidden),
            gate_up=self.backend.gated_matrix(
                self._outputs(f"{mlp}.gate_proj", *inner), self._outputs(f"{mlp}.up_proj", *inner)
            ),
            add_down=self._inputs(f"{mlp}.down_proj", *inner, bias=False),
        )

    def _channels(self, heads: range) -> range:
        size = self.shard.config.head_size
        return range(heads.start * size, heads.stop * size)

    def _table(self, name: str) -> Matrix | VocabularySlice:
        tokens = self.shard.vocabulary
        own = self.backend.matrix(self._outputs(name, self.shard.config.vocabulary, tokens))
        if self.communicator is None:
            return own
        widths = tuple(len(replace(self.shard, position=i).vocabulary) for i in range(self.shard.layout.tp))
        return VocabularySlice(own, tokens.start, widths, self.communicator, self.backend.upload)

    def _outputs(self, name: str, width: int, own: range) -> Tensor:
        return self.checkpoint.read(f"{name}.weight", (width, self.shard.config.hidden), self.dtype, own)

    def _inputs(self, name: str, width: int, own: range, bias: bool) -> AddTo:
        hidden = self.shard.config.hidden
        weights = self.checkpoint.read(f"{name}.weight", (hidden, width), self.dtype, range(hidden), own)
        once = bias and self.shard.position == 0  # or the sum would hold it once for each rank
        matrix = self.backend.matrix(weights, self._bias(name, hidden, range(hidden)) if once else None)
        return (InputSlice(matrix, self.communicator) if self.communicator else matrix).add_to

    def _bias(self, name: str, width: int, own: range) -> Tensor:
        return self.checkpoint.read(f"{name}.bias", (width,), torch.float32, own)

    def _norm(self, name: str, width: int) -> Norm:
        weight = self.checkpoint.read(f"{name}.weight", (width,), torch.float32, range(width))
        return Norm(weight.clone(), self.shard.config.norm_eps)
