"""Grouped-query attention."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from kvbaton.common.model.attention import Attention
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.engine.kernels.interface import KvCache, StoringCache
from kvbaton.engine.kernels.specs import AttentionSpec, QkNorm, RmsNorm
from kvbaton.engine.models.decoder import MixerBlock, SeparableMixer
from kvbaton.engine.models.rope import channel_order
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: Attention, norms: Norms, loader: LayerLoader) -> MixerBlock:
    def head_norm(name: str) -> RmsNorm:
        norm = loader.norm(name, spec.head_size)
        return norm if order is None else replace(norm, weight=norm.weight[order])

    shard, backend = loader.shard, loader.backend
    *parts, output = spec.matrices(shard.tp)
    order = channel_order(spec.rope, spec.head_size) if spec.rope else None
    qkv_rows, gate_rows = _rows(spec, [len(part.rows) for part in parts], order)
    qkv_proj = loader.linear(parts, qkv_rows, spec.qkv_bias)
    gate_proj = loader.linear(parts[:1], gate_rows, spec.qkv_bias) if spec.gated else None
    stores = spec.source_layer is None
    q_norm = head_norm(spec.names.qk_norms[0]) if spec.qk_norm else None
    k_norm = head_norm(spec.names.qk_norms[1]) if spec.qk_norm and stores else None
    if not stores:  # The published checkpoints have these tensors, which the model does not use.
        unused = tuple(f"{loader.prefix}{name}." for name in (*spec.names.qkv[1:], spec.names.qk_norms[1]))
        loader.checkpoint.mark_as_read(
            filter(lambda name: name.startswith(unused), loader.checkpoint.unread())
        )
    joint_norm = _norm_over_all_heads(spec, parts, order, loader) if spec.qk_norm_over_all_heads else None
    table, place = shard.cache.locate(loader.index if spec.source_layer is None else spec.source_layer)
    attention = AttentionSpec(
        layer=place,
        table=table,
        head_starts=spec.head_starts(shard.tp),
        cos_sin=loader.cos_sin(*spec.rope_table),
        window=spec.window,
        q_norm=q_norm,
        k_norm=k_norm,
        sinks=loader.small(spec.names.sinks, (spec.heads,), spec.local_heads(shard.tp))
        if spec.sinks
        else None,
        v_norm=spec.v_norm,
        stores=stores,
    )
    add_o_proj = loader.row_parallel(output, norms.after, spec.output_bias)

    def project(hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = qkv_proj.project(hidden, norms.before, batch=batch)  # [rows, all heads * head size]
        if joint_norm:
            mean_squares = loader.summed_over_ranks(backend.qk_mean_squares(qkv, joint_norm))
            qkv = backend.normalize_qk(qkv, mean_squares, joint_norm)
        return qkv

    def store(hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        cast(StoringCache, cache).store(project(hidden, batch), attention, batch)
        if loader.communicator:  # A barrier: the step may end here, and one rank reports that for them all.
            loader.summed_over_ranks(backend.join_columns("barrier", (hidden, range(1))))
        return hidden

    def forward(hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        attended = cache.attend(project(hidden, batch), attention, batch)  # [rows, query heads * head size]
        if gate_proj:
            attended = backend.gate(attended, gate_proj.project(hidden, norms.before, batch=batch))
        return add_o_proj(hidden, attended, batch)

    return SeparableMixer(forward, store)


def _norm_over_all_heads(
    spec: Attention, parts: list[MatrixSlice], order: list[int] | None, loader: LayerLoader
) -> QkNorm:
    (q, k, _), copied_keys = parts, spec.copied_kv_heads(loader.shard.tp) * spec.head_size
    q_norm, k_norm = map(loader.norm, spec.names.qk_norms, (q.shape[0], k.shape[0]))
    by_head = torch.cat([q_norm.weight[list(q.rows)], k_norm.weight[list(k.rows)]]).view(-1, spec.head_size)
    norm = replace(q_norm, weight=(by_head if order is None else by_head[:, order]).flatten())
    return QkNorm(norm, len(q.rows), len(k.rows), copied_keys, q.shape[0], k.shape[0])


def _rows(spec: Attention, sizes: list[int], order: list[int] | None) -> tuple[Tensor | None, Tensor | None]:
    """The joined projections' rows for Q, K and V, with RoPE's `order` within a head, and for the gate."""
    if order is None and not (spec.gated or spec.values_from_keys):
        return None, None
    q, *kv = (rows.view(-1, spec.head_size) for rows in torch.arange(sum(sizes)).split(sizes))
    q, gate = (q[0::2], q[1::2].flatten()) if spec.gated else (q, None)
    rotated = torch.cat([q, *kv[:1]])
    return torch.cat([rotated if order is None else rotated[:, order], *kv[-1:]]).flatten(), gate
