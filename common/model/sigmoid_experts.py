"""GLM-4.5 and MiniMax-M2, which choose their experts by sigmoid scores, with the keys that only they have.

families.py has their rows. Keys that transformers ignores must have the values that it assumes.
"""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.config_json import ConfigReader, renamed
from kvbaton.common.model.feed_forward import MIXTRAL_EXPERT, Dense, MlpNames, SigmoidScores
from kvbaton.common.model.layers import FeedForward
from kvbaton.common.model.rope import gather_rope


class _ExpertKeys(BaseModel):
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: Literal[1] = 1
    first_k_dense_replace: NonNegativeInt = 1
    moe_intermediate_size: PositiveInt
    n_shared_experts: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"


class _GlmKeys(BaseModel):
    use_qk_norm: bool = False


def glm4_moe(c: ConfigReader) -> ModelConfig:
    windows, qk_norm = c.windows(enabled=False), c.more_keys(_GlmKeys).use_qk_norm
    attention = c.attention(windows, c.ropes(windows, partial=True), qk_norm=qk_norm, output_bias=False)
    return c.model(attention, deepseek_experts(c))


def deepseek_experts(c: ConfigReader) -> list[FeedForward]:
    """The first layers are dense, and the others have routed experts and a shared one."""
    keys, dense = c.more_keys(_ExpertKeys), c.dense()[0]
    shared_size = keys.n_shared_experts * keys.moe_intermediate_size
    shared = Dense(dense.hidden, shared_size, dense.activation, MlpNames.within("mlp.shared_experts"))
    experts = c.mixture(
        "mlp.gate",
        MlpNames.within("mlp.experts.{}"),
        dense.activation,
        scaling=keys.routed_scaling_factor,
        sigmoid=SigmoidScores("mlp.gate.e_score_correction_bias", keys.n_group, keys.topk_group),
        shared=shared,
    )
    usual = ["dense" if layer < keys.first_k_dense_replace else "sparse" for layer in c.layers]
    types = c.for_each_layer("mlp_layer_types", keys.mlp_layer_types) or usual
    return [dense if each == "dense" else experts for each in types]


def respell_glm4_moe(raw: dict[str, Any]) -> dict[str, Any]:
    return renamed(raw, n_routed_experts="num_local_experts")


class _MiniMaxKeys(BaseModel):
    head_dim: PositiveInt = 128
    rotary_dim: PositiveInt | None = None
    attn_type_list: list[Literal[1]] | None = None  # 0 would be linear attention
    sliding_window: None = None
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    norm_topk_prob: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0


def minimax_m2(c: ConfigReader) -> ModelConfig:
    rotary_dim, windows = c.more_keys(_MiniMaxKeys).rotary_dim, c.windows(enabled=False)
    ropes = c.ropes(windows, partial=True)
    if rotary_dim not in (None, rotated := ropes[0].rotated_channels(c.head_size)):
        raise KvbatonError(
            f"config.json: rotary_dim is {rotary_dim}, but by partial_rotary_factor it is {rotated}. "
            "Remove the one that is wrong."
        )
    scores = SigmoidScores("block_sparse_moe.e_score_correction_bias")
    return c.model(
        c.attention(windows, ropes, qk_norm_over_all_heads=True),
        c.routed("block_sparse_moe.gate", MIXTRAL_EXPERT, sigmoid=scores),
    )


def respell_minimax_m2(raw: dict[str, Any]) -> dict[str, Any]:
    """The published configs give RoPE's part of a head as a number of channels."""
    keys = _MiniMaxKeys.model_validate(raw)
    if not keys.rotary_dim or "partial_rotary_factor" in gather_rope(raw, "full_attention", is_local=False):
        return raw
    return raw | {"partial_rotary_factor": keys.rotary_dim / keys.head_dim}
