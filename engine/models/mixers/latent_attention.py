"""Latent attention and its indexer. common/model/latent_attention.py describes them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvbaton.common.model.latent_attention import NORM_EPS, Indexer, LatentAttention
from kvbaton.engine.kernels.interface import KvCache
from kvbaton.engine.kernels.specs import CachedVector, RmsNorm
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.models.decoder import MixerBlock
from kvbaton.engine.models.quantized import is_quantized
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch

# From the hidden states and the queries' latent, the tokens that each row attends to.
_Select = Callable[[Tensor, Tensor, KvCache, ForwardBatch], Tensor]


def load(spec: LatentAttention, norms: Norms, loader: LayerLoader) -> MixerBlock:
    backend, tp, pairs = loader.backend, loader.shard.tp, _rope_order(spec.rope_size, spec.interleaved)
    to_latent = loader.linear(
        [spec.to_latent], torch.cat([torch.arange(spec.rank), spec.rank + pairs]), spec.bias
    )
    latent = CachedVector(
        *loader.shard.cache.locate(loader.index),
        range(spec.rank + spec.rope_size),
        loader.cos_sin(*spec.rope_table),
        _inner_norm(loader, "kv_a_layernorm", spec.rank),
    )
    to_query_latent = loader.linear(spec.to_query_latent, has_bias=spec.bias) if spec.query_rank else None
    q_norm = _inner_norm(loader, "q_a_layernorm", spec.query_rank) if spec.query_rank else norms.before
    rows = torch.arange(len(spec.to_queries(tp).rows)).view(-1, spec.key_size + spec.rope_size)
    to_q, to_q_rope = (
        loader.linear([spec.to_queries(tp)], each.flatten())
        for each in (rows[:, : spec.key_size], rows[:, spec.key_size + pairs])
    )
    into_latent, out_of_latent = map(backend.head_matrices, _key_and_value_matrices(spec, loader))
    select = _indexer(spec, spec.indexer, latent, norms.before, q_norm, loader) if spec.indexer else None
    add_o_proj = loader.row_parallel(spec.output(tp), norms.after, spec.bias)
    scale, carried = spec.score_multiplier / (spec.key_size + spec.rope_size) ** 0.5, loader.carried

    def forward(hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        cache.store_vector(to_latent.project(hidden, norms.before, batch=batch), latent, batch)
        x = hidden
        if to_query_latent:  # copied, because a later matrix of the same shape would overwrite it
            x = to_query_latent.project(hidden, norms.before, batch=batch)
            x = backend.join_columns("query latent", (x, range(x.shape[1])))
        if select:
            carried["selected"] = select(hidden, x, cache, batch)
        q = into_latent(to_q.project(x, q_norm, batch=batch))  # [rows, heads * rank]
        q_rope = to_q_rope.project(x, q_norm, batch=batch)
        attended = cache.attend_latent(q, q_rope, latent, scale, carried.get("selected"), batch)
        return add_o_proj(hidden, out_of_latent(attended), batch)

    return forward


def _key_and_value_matrices(spec: LatentAttention, loader: LayerLoader) -> tuple[Tensor, Tensor]:
    """[heads, rank, key size] and [heads, value size, rank].

    Quantized groups do not survive the transposition. They become float32, which does not round them again.
    """
    part = spec.from_latent(loader.shard.tp)
    exact = is_quantized(loader.checkpoint, loader.prefix + part.module)
    weights = widen((replace(loader, dtype=torch.float32) if exact else loader).weights(part))
    by_head = weights.view(-1, spec.key_size + spec.value_size, spec.rank)
    return by_head[:, : spec.key_size].mT, by_head[:, spec.key_size :]


def _indexer(
    spec: LatentAttention,
    indexer: Indexer,
    latent: CachedVector,
    norm: RmsNorm,
    q_norm: RmsNorm,
    loader: LayerLoader,
) -> _Select:
    """The checkpoint's heads have their rotated channels first, and the kernels want them last."""
    order = torch.cat(
        [torch.arange(spec.rope_size, indexer.size), _rope_order(spec.rope_size, indexer.interleaved)]
    )
    q, k, weights = spec.indexer_matrices
    to_q = loader.linear([q], torch.arange(len(q.rows)).view(-1, indexer.size)[:, order].flatten())
    to_k, to_weights = loader.linear([k], order), loader.linear([weights], sensitive=True)
    scale, bias = (
        loader.small(f"self_attn.indexer.k_norm.{x}", (indexer.size,))[order] for x in ("weight", "bias")
    )
    channels = range(latent.channels.stop, latent.channels.stop + indexer.size)
    key = replace(latent, channels=channels, norm=RmsNorm(scale, NORM_EPS), bias=bias)

    def select(hidden: Tensor, x: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        cache.store_vector(to_k.project(hidden, norm, batch=batch), key, batch)
        weights = to_weights.project(hidden, norm, batch=batch)
        weights = loader.backend.join_columns("indexer weights", (weights, range(indexer.heads)))
        return cache.select_tokens(to_q.project(x, q_norm, batch=batch), weights, key, indexer.top_k, batch)

    return select


def _inner_norm(loader: LayerLoader, name: str, width: int) -> RmsNorm:
    return replace(loader.norm(f"self_attn.{name}", width), eps=NORM_EPS)


def _rope_order(size: int, interleaved: bool) -> Tensor:
    """The order of the rotated channels that puts each pair half of them apart, as the kernels want."""
    channels = torch.arange(size)
    return torch.cat([channels[0::2], channels[1::2]]) if interleaved else channels
