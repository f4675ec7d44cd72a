"""Builds one rank's decoder from its slice of a checkpoint that has transformers' tensor names."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import AttentionSpec, Backend, Communicator, Matrix, RmsNorm
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.decoder import AddTo, Decoder, Layer
from kvbaton.engine.models.parallel import RowParallelMatrix, VocabParallelMatrix
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.sharding import Shard


@dataclass(frozen=True)
class Loader:
    shard: Shard
    checkpoint: Checkpoint
    backend: Backend
    dtype: torch.dtype
    communicator: Communicator | None = None  # for tensor parallelism; None if TP is 1
    shapes_only: bool = False  # the back end has the matrices' values already, so they are not read

    def decoder(self, context: int) -> Decoder:
        s, c = self.shard, self.shard.config
        cos_sin = cos_sin_table(c.rope, c.head_size, context)
        layers = [self._layer(index, cos_sin) for index in s.layers]
        tied_head = s.has_lm_head and c.tied_embeddings
        embedding = self._vocab_matrix("model.embed_tokens") if s.has_embedding or tied_head else None
        lm_head = self._vocab_matrix("lm_head") if s.has_lm_head and not tied_head else embedding
        return Decoder(
            embedding.lookup if embedding and s.has_embedding else None,
            layers,
            partial(lm_head.project, norm=self._norm("model.norm", c.hidden))
            if lm_head and s.has_lm_head
            else None,
        )

    def _layer(self, index: int, cos_sin: Tensor) -> Layer:
        s, c = self.shard, self.shard.config
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        # Each pair is a projection's full width, and this rank's range of its channels.
        queries = c.query_heads * c.head_size, self._channels(s.query_heads)
        keys = c.kv_heads * c.head_size, self._channels(s.kv_heads)
        intermediate = c.intermediate, s.intermediate
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", c.hidden),
            qkv=self.backend.matrix(
                torch.cat([self._column_parallel_weights(name, *part) for name, part in qkv.items()]),
                torch.cat([self._bias(name, *part) for name, part in qkv.items()]) if c.qkv_bias else None,
            ),
            attention=AttentionSpec(
                layer=index - s.layers.start,
                head_starts=s.head_starts,
                cos_sin=cos_sin,
                window=c.windows[index],
                q_norm=self._norm(f"{attn}.q_norm", c.head_size) if c.qk_norm else None,
                k_norm=self._norm(f"{attn}.k_norm", c.head_size) if c.qk_norm else None,
            ),
            add_o_proj=self._row_parallel(f"{attn}.o_proj", *queries, bias=c.output_bias),
            mlp_norm=self._norm(f"{layer}.post_attention_layernorm", c.hidden),
            gate_up=self.backend.gated_matrix(
                self._column_parallel_weights(f"{mlp}.gate_proj", *intermediate),
                self._column_parallel_weights(f"{mlp}.up_proj", *intermediate),
            ),
            add_down_proj=self._row_parallel(f"{mlp}.down_proj", *intermediate, bias=False),
        )

    def _channels(self, heads: range) -> range:
        size = self.shard.config.head_size
        return range(heads.start * size, heads.stop * size)

    def _vocab_matrix(self, name: str) -> Matrix | VocabParallelMatrix:
        tokens = self.shard.vocabulary
        weights = self._column_parallel_weights(name, self.shard.config.vocabulary, tokens)
        local = self.backend.matrix(weights, sensitive=True)
        if self.communicator is None:
            return local
        widths = tuple(len(replace(self.shard, tp_rank=i).vocabulary) for i in range(self.shard.layout.tp))
        return VocabParallelMatrix(local, tokens.start, widths, self.communicator, self.backend.upload)

    def _column_parallel_weights(self, name: str, width: int, local: range) -> Tensor:
        return self._weights(name, (width, self.shard.config.hidden), local)

    def _row_parallel(self, name: str, width: int, local: range, bias: bool) -> AddTo:
        hidden = self.shard.config.hidden
        weights = self._weights(name, (hidden, width), range(hidden), local)
        adds_bias = bias and self.shard.tp_rank == 0  # or the all-reduce would add it once for each rank
        matrix = self.backend.matrix(weights, self._bias(name, hidden, range(hidden)) if adds_bias else None)
        return (RowParallelMatrix(matrix, self.communicator) if self.communicator else matrix).add_to

    def _weights(self, name: str, shape: tuple[int, int], *part: range) -> Tensor:
        device = "meta" if self.shapes_only else "cpu"
        return self.checkpoint.read(f"{name}.weight", shape, self.dtype, *part, device=device)

    def _bias(self, name: str, width: int, local: range) -> Tensor:
        return self.checkpoint.read(f"{name}.bias", (width,), torch.float32, local)

    def _norm(self, name: str, width: int) -> RmsNorm:
        weight = self.checkpoint.read(f"{name}.weight", (width,), torch.float32, range(width))
        return RmsNorm(weight.clone(), self.shard.config.norm_eps)
