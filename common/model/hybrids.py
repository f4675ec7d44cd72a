"""The families in which some layers have a recurrent mixer, with the keys of config.json that only they have.

families.py has their rows.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from kvbaton.common.errors import KvbatonError, excerpt
from kvbaton.common.model.absent import Absent
from kvbaton.common.model.attention import Attention, AttentionNames
from kvbaton.common.model.config import ModelConfig, OuterNames
from kvbaton.common.model.config_json import ConfigReader, renamed, require
from kvbaton.common.model.feed_forward import Dense, Latent, MlpNames, Routed, SigmoidScores
from kvbaton.common.model.layers import FeedForward, Mixer, NormNames
from kvbaton.common.model.recurrent import GatedDeltaNet, Mamba2, Recurrent
from kvbaton.common.model.short_conv import ShortConv

_FULL, _LINEAR = "full_attention", "linear_attention"
_OLD_LAYER_TYPES = {"attention": _FULL, "mamba": _LINEAR}
_NEMOTRON_LETTERS = {"M": _LINEAR, "*": _FULL, "-": "mlp", "E": "moe"}
_Recurrent = TypeVar("_Recurrent", bound=Recurrent)
_Taps = Annotated[int, Field(ge=2)]
# JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
_Limit = Annotated[NonNegativeFloat, BeforeValidator(lambda v: v.get("__float__") if type(v) is dict else v)]


class _QwenKeys(BaseModel):
    full_attention_interval: PositiveInt = 4
    linear_num_value_heads: PositiveInt = 32
    linear_num_key_heads: PositiveInt = 16
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: _Taps = 4
    shared_expert_intermediate_size: PositiveInt = 512
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    hidden_act: Literal["silu"] = "silu"  # it is also the convolution's


def qwen3_5(c: ConfigReader) -> ModelConfig:
    return _qwen(c, c.dense())


def qwen3_5_moe(c: ConfigReader) -> ModelConfig:
    require("norm_topk_prob", c.keys.norm_topk_prob, True)
    return _qwen(c, _qwen_experts(c))


def qwen3_next(c: ConfigReader) -> ModelConfig:
    return _qwen(c, _qwen_experts(c), by_key_head=True)


def _qwen_experts(c: ConfigReader) -> list[FeedForward]:
    size = c.more_keys(_QwenKeys).shared_expert_intermediate_size
    shared = Dense(c.keys.hidden_size, size, names=MlpNames.within("mlp.shared_expert"))
    names = MlpNames.within("mlp.experts.{}")
    return c.routed("mlp.gate", names, shared=shared, shared_gate_name="mlp.shared_expert_gate")


def _qwen(c: ConfigReader, feed_forwards: Sequence[FeedForward], by_key_head: bool = False) -> ModelConfig:
    keys = c.more_keys(_QwenKeys)
    delta = GatedDeltaNet(
        c.keys.hidden_size,
        value_heads=keys.linear_num_value_heads,
        key_heads=keys.linear_num_key_heads,
        key_size=keys.linear_key_head_dim,
        value_size=keys.linear_value_head_dim,
        taps=keys.linear_conv_kernel_dim,
        module="linear_attn",
        by_key_head=by_key_head,
    )
    mixers: dict[str, Mixer] = {
        _FULL: _attention(c, has_rope=True, partial=True, qk_norm=True, gated=True),
        _LINEAR: _checked(delta, "linear_num_key_heads", "linear_num_value_heads"),
    }
    types = _layer_types(c, mixers, lambda i: _LINEAR if (i + 1) % keys.full_attention_interval else _FULL)
    return c.model([mixers[each] for each in types], feed_forwards, norm_offset=1.0)


class _GraniteKeys(BaseModel):
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: PositiveInt = 1024
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_d_conv: _Taps = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[_Limit, _Limit] | None = None
    hidden_act: Literal["silu"] = "silu"  # it is also the convolution's


def granite_hybrid(c: ConfigReader) -> ModelConfig:
    keys, hidden = c.more_keys(_GraniteKeys), c.keys.hidden_size
    head_size, rest = divmod(keys.mamba_expand * hidden, keys.mamba_n_heads)
    if keys.mamba_d_head not in ("auto", head_size) or rest:
        raise KvbatonError(
            "config.json: mamba_n_heads times mamba_d_head is not mamba_expand times hidden_size. "
            "Correct the one that is wrong."
        )
    mamba = Mamba2(
        hidden,
        value_heads=keys.mamba_n_heads,
        key_heads=keys.mamba_n_groups,
        key_size=keys.mamba_d_state,
        value_size=head_size,
        taps=keys.mamba_d_conv,
        module="mamba",
        conv_bias=keys.mamba_conv_bias,
        projection_bias=keys.mamba_proj_bias,
        step_limits=keys.time_step_limit or (0, math.inf),
    )
    has_rope = keys.position_embedding_type == "rope"
    mixers: dict[str, Mixer] = {
        _FULL: _attention(c, has_rope, score_multiplier=c.granite_score_multiplier),
        _LINEAR: _checked(mamba, "mamba_n_groups", "mamba_n_heads"),
    }
    names = MlpNames(("shared_mlp.input_linear",) * 2, "shared_mlp.output_linear")
    shared = Dense(hidden, keys.shared_intermediate_size, names=names)
    return c.model(
        [mixers[each] for each in _layer_types(c, mixers, lambda layer: _LINEAR)],
        c.granite_experts(shared=shared) if c.keys.num_local_experts else [shared for _ in c.layers],
        **c.granite_multipliers,
    )


class _NemotronKeys(BaseModel):
    mamba_num_heads: PositiveInt = 128
    n_groups: PositiveInt = 8
    ssm_state_size: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    conv_kernel: _Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[_Limit, _Limit] | None = None
    mamba_hidden_act: Literal["silu"] = "silu"
    mlp_hidden_act: Literal["relu2"] = "relu2"
    n_shared_experts: Literal[1] = 1
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1


def nemotron_h(c: ConfigReader) -> ModelConfig:
    """Each layer is only a mixer or only a feed-forward block, and both are named `mixer`."""
    keys, hidden = c.more_keys(_NemotronKeys), c.keys.hidden_size
    require("sliding_window", c.keys.sliding_window, None)
    mamba = Mamba2(
        hidden,
        value_heads=keys.mamba_num_heads,
        key_heads=keys.n_groups,
        key_size=keys.ssm_state_size,
        value_size=keys.mamba_head_dim,
        taps=keys.conv_kernel,
        module="mixer",
        conv_bias=keys.use_conv_bias,
        projection_bias=keys.use_bias,
        step_limits=keys.time_step_limit or (0, math.inf),
    )
    names = AttentionNames(tuple(f"mixer.{each}_proj" for each in "qkv"), "mixer.o_proj")
    mixers: dict[str, Mixer] = {
        _FULL: _attention(c, has_rope=False, names=names),
        _LINEAR: _checked(mamba, "n_groups", "mamba_num_heads"),
    }
    types = _layer_types(c, [*mixers, "mlp", "moe"], lambda layer: _LINEAR)
    blocks: dict[str, FeedForward] = {"mlp": _relu2_mlp(hidden, c.keys.intermediate_size, "mixer")}
    if "moe" in types:
        blocks["moe"] = _nemotron_experts(c, keys)
    return c.model(
        [mixers.get(each, Absent()) for each in types],
        [blocks.get(each, Absent()) for each in types],
        NormNames("norm"),
        NormNames("norm"),
        names=OuterNames("model.embeddings", "model.norm_f"),
    )


def _nemotron_experts(c: ConfigReader, keys: _NemotronKeys) -> Routed:
    latent = keys.moe_latent_size
    return c.mixture(
        "mixer.gate",
        MlpNames.within("mixer.experts.{}", "relu2"),
        "relu2",
        scaling=keys.routed_scaling_factor,
        sigmoid=SigmoidScores("mixer.gate.e_score_correction_bias", keys.n_group, keys.topk_group),
        latent=Latent(latent, "mixer.fc1_latent_proj", "mixer.fc2_latent_proj") if latent else None,
        shared=_relu2_mlp(
            c.keys.hidden_size, keys.moe_shared_expert_intermediate_size, "mixer.shared_experts"
        ),
    )


def _relu2_mlp(hidden: int, size: int, module: str) -> Dense:
    return Dense(hidden, size, "relu2", MlpNames.within(module, "relu2"))


def respell_nemotron_h(raw: dict[str, Any]) -> dict[str, Any]:
    """The layers are a list or a string of letters. Their number need not be given."""
    raw = renamed(
        raw,
        layers_block_type="layer_types",
        layer_norm_epsilon="rms_norm_eps",
        n_routed_experts="num_local_experts",
        mamba_n_groups="n_groups",
        mamba_d_conv="conv_kernel",
        mamba_dt_limit="time_step_limit",
        mamba_conv_bias="use_conv_bias",
    )
    if raw.get("attention_head_dim") and not raw.get("head_dim"):
        raw["head_dim"] = raw["attention_head_dim"]
    if not (types := raw.get("layer_types")):
        pattern = raw.get("hybrid_override_pattern")
        if not (isinstance(pattern, str) and pattern and set(pattern) <= _NEMOTRON_LETTERS.keys()):
            raise KvbatonError(
                f"config.json: hybrid_override_pattern is {excerpt(pattern)}. It must have one of "
                f"{' '.join(_NEMOTRON_LETTERS)} for each layer."
            )
        types = [_NEMOTRON_LETTERS[letter] for letter in pattern]
    return {"num_hidden_layers": len(types) if isinstance(types, list) else 1} | raw | {"layer_types": types}


class _Lfm2Keys(BaseModel):
    full_attn_idxs: list[int] | None = None
    conv_L_cache: _Taps = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256


def lfm2(c: ConfigReader) -> ModelConfig:
    keys, hidden, size = c.more_keys(_Lfm2Keys), c.keys.hidden_size, c.keys.intermediate_size
    if keys.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if keys.block_ffn_dim_multiplier:
            size = int(keys.block_ffn_dim_multiplier * size)
            size += -size % keys.block_multiple_of
    w1, w2, w3 = (f"feed_forward.w{i}" for i in (1, 2, 3))
    qk_norms = "self_attn.q_layernorm", "self_attn.k_layernorm"
    names = AttentionNames(output="self_attn.out_proj", qk_norms=qk_norms)
    heads = math.gcd(hidden, c.keys.num_attention_heads)
    mixers: dict[str, Mixer] = {
        _FULL: _attention(c, has_rope=True, qk_norm=True, names=names),
        "conv": ShortConv(hidden, heads, keys.conv_L_cache, keys.conv_bias),
    }
    full = c.layers if keys.full_attn_idxs is None else keys.full_attn_idxs
    return c.model(
        [mixers[each] for each in _layer_types(c, mixers, lambda layer: _FULL if layer in full else "conv")],
        [replace(block, size=size) for block in c.dense(names=MlpNames((w1, w3), w2))],
        NormNames("operator_norm"),
        NormNames("ffn_norm"),
        names=OuterNames(norm="model.embedding_norm"),
    )


def respell_lfm2(raw: dict[str, Any]) -> dict[str, Any]:
    return renamed(
        raw,
        norm_eps="rms_norm_eps",
        block_ff_dim="intermediate_size",
        tie_embedding="tie_word_embeddings",
    )


def _layer_types(c: ConfigReader, supported: Iterable[str], rule: Callable[[int], str]) -> list[str]:
    """`rule` gives a layer's type, for a config that does not list them."""
    require("use_sliding_window", c.keys.use_sliding_window, False)
    types = [_OLD_LAYER_TYPES.get(each, each) for each in c.listed_layer_types() or map(rule, c.layers)]
    for each in types:
        require("the layer type", each, *supported)
    if _FULL not in types:
        raise KvbatonError(
            "config.json: a model with no attention layer is not supported. If this one has some, "
            "list each layer's type in layer_types."
        )
    return types


def _attention(c: ConfigReader, has_rope: bool, partial: bool = False, **fields: Any) -> Attention:
    rope = c.ropes([None], partial)[0] if has_rope else None
    return c.attention([None], [rope], **fields)[0]


def _checked(mixer: _Recurrent, groups_key: str, heads_key: str) -> _Recurrent:
    if mixer.value_heads % mixer.key_heads:
        groups, heads = f"{groups_key} ({mixer.key_heads})", f"{heads_key} ({mixer.value_heads})"
        raise KvbatonError(f"config.json: {groups} does not divide {heads}. Correct the one that is wrong.")
    return mixer
