"""The families with latent attention: DeepSeek's, and Kimi's and GLM's that follow it.

This has the keys of config.json that only they have. families.py has their rows.
"""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PositiveInt

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.config_json import ConfigReader, renamed, require
from kvbaton.common.model.latent_attention import Indexer, LatentAttention
from kvbaton.common.model.sigmoid_experts import deepseek_experts

MAX_LATENT_SIZE = 1024  # the channels that a token stores in a layer. The C kernels have this too.

_IndexerTypes = list[Literal["full", "shared"]]
_LETTERS = {"F": "full", "S": "shared"}
_Pattern = Annotated[
    _IndexerTypes, BeforeValidator(lambda v: [*map(_LETTERS.get, v)] if type(v) is str else v)
]


class _LatentKeys(BaseModel):
    kv_lora_rank: PositiveInt = 512
    q_lora_rank: PositiveInt | None
    qk_nope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True


class _IndexerKeys(BaseModel):
    q_lora_rank: PositiveInt
    rope_interleave: Literal[True] = True
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    indexer_rope_interleave: bool | None = None
    # Three ways to say which layers have no indexer of their own. The first that is given counts.
    indexer_types: _IndexerTypes | None = None
    index_topk_pattern: _Pattern | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2


def deepseek_v3(c: ConfigReader) -> ModelConfig:
    return c.model([_latent_attention(c)] * len(c.layers), deepseek_experts(c))


def deepseek_v32(c: ConfigReader) -> ModelConfig:
    return _sparse(c, interleaved=False)


def glm_moe_dsa(c: ConfigReader) -> ModelConfig:
    return _sparse(c, interleaved=True)


def _sparse(c: ConfigReader, interleaved: bool) -> ModelConfig:
    keys, mixers, source = c.more_keys(_IndexerKeys), [], 0
    if keys.indexer_rope_interleave is not None:
        require("indexer_rope_interleave", keys.indexer_rope_interleave, interleaved)
    if keys.index_head_dim % 2 or keys.index_head_dim < c.head_size:
        raise KvbatonError("config.json: index_head_dim must be even, and at least qk_rope_head_dim.")
    indexed = _latent_attention(
        c, Indexer(keys.index_n_heads, keys.index_head_dim, keys.index_topk, interleaved)
    )
    for layer, kind in enumerate(_indexer_types(c, keys)):
        source = layer if kind == "full" else source
        mixers.append(indexed if kind == "full" else replace(indexed, indexer=None, source_layer=source))
    return c.model(mixers, deepseek_experts(c))


def _indexer_types(c: ConfigReader, keys: _IndexerKeys) -> _IndexerTypes:
    period, offset = max(keys.index_topk_freq, 1), keys.index_skip_topk_offset
    types = (
        c.for_each_layer("indexer_types", keys.indexer_types)
        or c.for_each_layer("index_topk_pattern", keys.index_topk_pattern)
        or ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in c.layers]
    )
    if types[0] != "full":
        raise KvbatonError("config.json: the first layer has no indexer. Correct indexer_types.")
    return types


def _latent_attention(c: ConfigReader, indexer: Indexer | None = None) -> LatentAttention:
    keys, (rope,) = c.more_keys(_LatentKeys), c.ropes([None])
    mscale = 1 + 0.1 * float(c.rope_keys().get("mscale_all_dim", 0)) * math.log(max(rope.factor, 1))
    mixer = LatentAttention(
        c.keys.hidden_size,
        c.keys.num_attention_heads,
        rank=keys.kv_lora_rank,
        query_rank=keys.q_lora_rank,
        key_size=keys.qk_nope_head_dim,
        rope_size=c.head_size,
        value_size=keys.v_head_dim,
        rope=rope,
        interleaved=keys.rope_interleave,
        score_multiplier=mscale**2,
        bias=c.keys.attention_bias,
        indexer=indexer,
    )
    if mixer.rank % 2 or mixer.cache.head_size > MAX_LATENT_SIZE:
        raise KvbatonError(
            f"config.json: kv_lora_rank {mixer.rank} is not supported. It must be even, and with the keys "
            f"that are stored beside it at most {MAX_LATENT_SIZE}."
        )
    return mixer


def respell(raw: dict[str, Any]) -> dict[str, Any]:
    """A head's size is that of its rotated part, whatever head_dim says, because only RoPE depends on it."""
    return renamed(raw, n_routed_experts="num_local_experts") | {"head_dim": raw.get("qk_rope_head_dim", 64)}
