"""Builds one rank's decoder from its slice of a checkpoint that has transformers' tensor names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.families import FAMILIES
from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.interface import (
    AttentionSpec,
    Backend,
    Communicator,
    ExpertWeights,
    Linear,
    LoraWeights,
    Matrix,
    Projection,
    RmsNorm,
    RouterSpec,
)
from kvbaton.engine.kernels.weights import Weights, join_rows, widen
from kvbaton.engine.models.adapter_reader import AdapterReader
from kvbaton.engine.models.checkpoint import Checkpoint, MatrixSlice
from kvbaton.engine.models.decoder import AddTo, Decoder, DenseMlp, Layer
from kvbaton.engine.models.parallel import RowParallelMatrix, VocabParallelMatrix
from kvbaton.engine.models.quantized import QuantizedReader, is_quantized
from kvbaton.engine.models.rope import channel_order, cos_sin_table
from kvbaton.engine.models.unread import check_layer_count, check_layer_was_read, check_rest_was_read
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import Ints

Rows = TypeVar("Rows", bound=Weights)


class Outputs(NamedTuple):
    """A projection's output channels."""

    width: int  # in the whole model
    local: range  # those of this rank


@dataclass(frozen=True)
class Loader:
    shard: Shard
    checkpoint: Checkpoint
    backend: Backend
    dtype: torch.dtype
    communicator: Communicator | None = None  # for tensor parallelism; None if TP is 1
    shapes_only: bool = False  # the back end has the matrices' values already, so they are not read
    adapters: Sequence[AdapterReader] = ()

    def decoder(self, context: int) -> Decoder:
        s, c = self.shard, self.shard.config
        check_layer_count(self.checkpoint, c.layers)
        cos_sin_for = cache(lambda rope: cos_sin_table(rope, c.head_size, context, c.score_multiplier))
        reads_every_tensor, layers = s.tp_rank == 0 and not self.shapes_only, []
        for index in s.layers:
            layers.append(self._layer(index, cos_sin_for(self._rope_of(index))))
            if reads_every_tensor:
                check_layer_was_read(self.checkpoint, index)
        decoder = self._with_vocabulary(layers)
        if reads_every_tensor:
            check_rest_was_read(self.checkpoint, s)
        return decoder

    def _with_vocabulary(self, layers: list[Layer]) -> Decoder:
        s, c = self.shard, self.shard.config
        if not (s.has_embedding or s.has_lm_head):
            return Decoder(None, layers, None)
        (embedding, lm_head), vocab_matrix = self._vocab_names(), cache(self._vocab_matrix)
        embed = self._embed(vocab_matrix(embedding)) if s.has_embedding else None
        if not s.has_lm_head:
            return Decoder(embed, layers, None)
        norm = self._norm("model.norm", c.hidden)
        norm = replace(norm, weight=norm.weight / c.logits_divisor)
        return Decoder(embed, layers, partial(vocab_matrix(lm_head).project, norm=norm))

    def _layer(self, index: int, cos_sin: Tensor) -> Layer:
        s, c = self.shard, self.shard.config
        layer = f"model.layers.{index}"
        attn = f"{layer}.self_attn"
        queries = Outputs(c.query_heads * c.head_size, self._channels(s.query_heads))
        keys = Outputs(c.kv_heads * c.head_size, self._channels(s.kv_heads))
        after_attention, mlp_norm, after_mlp = self._block_norms(layer)
        feed_forward = self._experts if index in c.routed_layers else self._dense_mlp
        table, place = s.cache.locate(index)
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", c.hidden),
            qkv=self._qkv(attn, {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
            attention=AttentionSpec(
                layer=place,
                table=table,
                head_starts=s.head_starts,
                cos_sin=cos_sin,
                window=c.windows[index],
                q_norm=self._head_norm(f"{attn}.q_norm"),
                k_norm=self._head_norm(f"{attn}.k_norm"),
            ),
            add_o_proj=self._row_parallel(f"{attn}.o_proj", *queries, c.output_bias, after_attention),
            add_feed_forward=feed_forward(layer, mlp_norm, after_mlp),
        )

    def _qkv(self, attn: str, outputs: dict[str, Outputs]) -> Linear:
        def join(qkv: list[Tensor]) -> Tensor:
            return torch.cat(self._order_qkv(*qkv))

        parts = self._column_parallel(attn, "qkv_proj", outputs)
        weights, bias = join_rows(self._order_qkv(*map(self._weights, parts))), None
        if self.shard.config.qkv_bias:
            bias = join([self._bias(f"{attn}.{name}", *each) for name, each in outputs.items()])
        return self._with_adapters(self.backend.matrix(weights, bias), parts, join)

    def _block_norms(self, layer: str) -> tuple[RmsNorm | None, RmsNorm, RmsNorm | None]:
        """Those after attention, before the feed-forward block, and after it."""

        def norm(name: str) -> RmsNorm:
            return self._norm(f"{layer}.{name}_layernorm", self.shard.config.hidden)

        if self.shard.config.post_norms:
            return norm("post_attention"), norm("pre_feedforward"), norm("post_feedforward")
        return None, norm("post_attention"), None

    def _rope_of(self, layer: int) -> Rope | None:
        c = self.shard.config
        if layer in c.layers_without_rope:
            return None
        return c.sliding_rope if c.sliding_rope and c.windows[layer] else c.rope

    def _order_qkv(self, q: Rows, k: Rows, v: Rows) -> list[Rows]:
        return [self._in_rope_order(q), self._in_rope_order(k), v]

    def _in_rope_order(self, channels: Rows) -> Rows:
        """Its first axis is the channels of some heads."""
        c = self.shard.config
        if channels.is_meta or (order := channel_order(c.rope, c.head_size)) is None:
            return channels
        return cast(Rows, channels[torch.arange(len(channels)).view(-1, c.head_size)[:, order].flatten()])

    def _head_norm(self, name: str) -> RmsNorm | None:
        if not self.shard.config.qk_norm:
            return None
        norm = self._norm(name, self.shard.config.head_size)
        return replace(norm, weight=self._in_rope_order(norm.weight))

    def _dense_mlp(self, layer: str, norm: RmsNorm, after: RmsNorm | None) -> AddTo:
        c, mlp = self.shard.config, f"{layer}.mlp"
        outputs = Outputs(c.intermediate, self.shard.intermediate)
        gate, up = self._column_parallel(mlp, "gate_up_proj", {"gate_proj": outputs, "up_proj": outputs})
        matrix = self.backend.gated_matrix(self._weights(gate), self._weights(up), c.activation)
        gate_up = self._with_adapters(matrix, [gate, up])
        return DenseMlp(norm, gate_up, self._row_parallel(f"{mlp}.down_proj", *outputs, False, after)).add_to

    def _experts(self, layer: str, norm: RmsNorm, after: RmsNorm | None) -> AddTo:
        c, names = self.shard.config, FAMILIES[self.shard.config.family].experts
        assert names
        local, width, hidden = self.shard.expert_intermediate, c.expert_intermediate, range(c.hidden)
        if any(
            f"{layer}.{block}.experts.gate_up_proj" in self.checkpoint
            for block in ("mlp", "block_sparse_moe")
        ):
            raise KvbatonError(
                "The experts were saved with save_original_format=False, which is not supported. "
                "Load the model with transformers, and save it without that argument."
            )

        def read(name: str, expert: int, shape: tuple[int, int], rows: range, columns: range) -> Weights:
            if "{}" in name:
                return self._weights(MatrixSlice(f"{layer}.{name.format(expert)}", shape, rows, columns))
            return self._floats(
                f"{layer}.{name}", (c.experts, *shape), range(expert, expert + 1), rows, columns
            )[0]

        def weights_of(expert: int) -> ExpertWeights:
            up_start = width if names.up == names.gate else 0
            shape, up_rows = (
                (up_start + width, c.hidden),
                range(up_start + local.start, up_start + local.stop),
            )
            down = read(names.down, expert, (c.hidden, width), hidden, local)
            return ExpertWeights(
                read(names.gate, expert, shape, local, hidden),
                read(names.up, expert, shape, up_rows, hidden),
                down,
            )

        logits = widen(
            self._weights(
                MatrixSlice(f"{layer}.{names.router}", (c.experts, c.hidden), range(c.experts), hidden)
            )
        )
        router = RouterSpec(norm, logits, c.experts_per_token, c.renormalize_experts)
        experts = self.backend.experts(router, map(weights_of, range(c.experts)), c.activation)
        return self._add_to_residual(experts, after)

    def _vocab_names(self) -> tuple[str, str]:
        """Of the embeddings and the LM head. As in transformers, stored ones that differ are not tied."""
        c, names = self.shard.config, ("model.embed_tokens", "lm_head")
        stored = [name for name in names if f"{name}.weight" in self.checkpoint]
        if not (c.tied_embeddings and stored) or is_quantized(self.checkpoint, "lm_head"):
            return names
        first, last = (f"{name}.weight" for name in (stored[0], stored[-1]))
        differ = first != last and not self.checkpoint.are_equal(first, last, (c.vocabulary, c.hidden))
        return names if differ else (stored[0], stored[0])

    def _embed(self, matrix: Matrix | VocabParallelMatrix) -> Callable[[Ints], Tensor]:
        # Rounded as in transformers, because Gemma was trained with the rounded value.
        factor = float(torch.tensor(self.shard.config.embedding_multiplier).to(self.dtype))
        if factor == 1:
            return matrix.lookup
        return lambda tokens: self.backend.scale(matrix.lookup(tokens), factor)

    def _channels(self, heads: range) -> range:
        size = self.shard.config.head_size
        return range(heads.start * size, heads.stop * size)

    def _vocab_matrix(self, name: str) -> Matrix | VocabParallelMatrix:
        c, tokens = self.shard.config, self.shard.vocabulary
        weights = self._weights(MatrixSlice(name, (c.vocabulary, c.hidden), tokens, range(c.hidden)))
        local = self.backend.matrix(weights, sensitive=True)
        if self.communicator is None:
            return local
        widths = tuple(len(replace(self.shard, tp_rank=i).vocabulary) for i in range(self.shard.layout.tp))
        return VocabParallelMatrix(local, tokens.start, widths, self.communicator, self.backend.zeros_like)

    def _column_parallel(self, block: str, fused_name: str, parts: dict[str, Outputs]) -> list[MatrixSlice]:
        """This rank's rows of each projection. Some families store them in the one tensor `fused_name`."""
        hidden = self.shard.config.hidden
        if not FAMILIES[self.shard.config.family].fused_projections:
            return [
                MatrixSlice(f"{block}.{name}", (p.width, hidden), p.local, range(hidden))
                for name, p in parts.items()
            ]
        *starts, total = accumulate((part.width for part in parts.values()), initial=0)
        rows = (
            range(at + p.local.start, at + p.local.stop) for at, p in zip(starts, parts.values(), strict=True)
        )
        return [MatrixSlice(f"{block}.{fused_name}", (total, hidden), each, range(hidden)) for each in rows]

    def _row_parallel(self, name: str, width: int, local: range, bias: bool, norm: RmsNorm | None) -> AddTo:
        hidden = self.shard.config.hidden
        part = MatrixSlice(name, (hidden, width), range(hidden), local)
        adds_bias = bias and self.shard.tp_rank == 0  # or the all-reduce would add it once for each rank
        matrix = self.backend.matrix(
            self._weights(part), self._bias(name, hidden, range(hidden)) if adds_bias else None
        )
        return self._add_to_residual(self._with_adapters(matrix, [part]), norm)

    def _with_adapters(
        self, matrix: Matrix, parts: list[MatrixSlice], join: Callable[[list[Tensor]], Tensor] = torch.cat
    ) -> Linear:
        adapters = [adapter.read(parts, join, self.dtype) for adapter in self.adapters]
        if self.shapes_only:
            adapters = [each and LoraWeights(each.a.to("meta"), each.b.to("meta")) for each in adapters]
        return matrix.with_adapters(adapters) if any(adapters) else matrix

    def _add_to_residual(self, local: Projection, norm: RmsNorm | None) -> AddTo:
        """Sums a block's output over the ranks, and then applies `norm` and the residual multiplier."""
        backend, factor = self.backend, self.shard.config.residual_multiplier
        whole = RowParallelMatrix(local, self.communicator, backend.scale) if self.communicator else local
        if norm is None and factor == 1:
            return whole.add_to
        return lambda residual, x, batch: backend.add_scaled(
            residual, whole.project(x, batch=batch), factor, norm
        )

    def _weights(self, part: MatrixSlice) -> Weights:
        if (format := self.shard.config.stored_format) and is_quantized(self.checkpoint, part.module):
            return QuantizedReader(self.checkpoint, format, part).read(self.dtype, self.shapes_only)
        return self._floats(*part)

    def _floats(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        device = "meta" if self.shapes_only else "cpu"
        return self.checkpoint.read(f"{name}.weight", shape, self.dtype, *part, device=device)

    def _bias(self, name: str, width: int, local: range) -> Tensor:
        return self.checkpoint.read(f"{name}.bias", (width,), torch.float32, local)

    def _norm(self, name: str, width: int) -> RmsNorm:
        weight = self.checkpoint.read(f"{name}.weight", (width,), torch.float32, range(width))
        return RmsNorm(weight + self.shard.config.norm_offset, self.shard.config.norm_eps)
