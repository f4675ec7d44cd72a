"""Grouped-query attention."""

from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from kvbaton.common.model.attention import Attention
from kvbaton.engine.kernels.interface import AttentionSpec, KvCache, RmsNorm
from kvbaton.engine.kernels.weights import Weights, join_rows
from kvbaton.engine.models.decoder import MixerBlock
from kvbaton.engine.models.rope import channel_order
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch

Rows = TypeVar("Rows", bound=Weights)


def load(spec: Attention, norms: Norms, loader: LayerLoader) -> MixerBlock:
    def join(qkv: list[Tensor]) -> Tensor:
        return torch.cat(_order_qkv(spec, *qkv))

    def head_norm(name: str) -> RmsNorm:
        norm = loader.norm(name, spec.head_size)
        return replace(norm, weight=_in_rope_order(spec, norm.weight))

    shard = loader.shard
    *parts, output = spec.matrices(shard.tp)
    weights = join_rows(_order_qkv(spec, *map(loader.weights, parts)))
    bias = join(list(map(loader.bias, parts))) if spec.qkv_bias else None
    qkv_proj = loader.with_adapters(loader.backend.matrix(weights, bias), parts, join)
    q_norm, k_norm = map(head_norm, spec.names.qk_norms) if spec.qk_norm else (None, None)
    table, place = shard.cache.locate(loader.index)
    attention = AttentionSpec(
        layer=place,
        table=table,
        head_starts=spec.head_starts(shard.tp),
        cos_sin=loader.cos_sin(spec.rope, spec.head_size, spec.score_multiplier),
        window=spec.window,
        q_norm=q_norm,
        k_norm=k_norm,
    )
    add_o_proj = loader.row_parallel(output, norms.after, spec.output_bias)

    def forward(hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        qkv = qkv_proj.project(hidden, norms.before, batch=batch)  # [rows, all heads * head size]
        attended = cache.attend(qkv, attention, batch)  # [rows, query heads * head size]
        return add_o_proj(hidden, attended, batch)

    return forward


def _order_qkv(spec: Attention, q: Rows, k: Rows, v: Rows) -> list[Rows]:
    return [_in_rope_order(spec, q), _in_rope_order(spec, k), v]


def _in_rope_order(spec: Attention, channels: Rows) -> Rows:
    """Its first axis is the channels of some heads."""
    order = channel_order(spec.rope, spec.head_size) if spec.rope else None
    if channels.is_meta or order is None:
        return channels
    return cast(Rows, channels[torch.arange(len(channels)).view(-1, spec.head_size)[:, order].flatten()])
