"""Reads config.json into one description of a decoder, and refuses what cannot be served."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from kvbaton.common.errors import KvbatonError, first_validation_error, one_of
from kvbaton.common.model.cache import CacheSpec, KeepAll, KeepWindow, LayerCache
from kvbaton.common.model.families import FAMILIES, MULTIMODAL, Family
from kvbaton.common.model.quantized import StoredFormat, parse_quantization
from kvbaton.common.model.rope import LAYER_TYPES, Rope, gather_rope, parse_rope
from kvbaton.common.setting_types import Dtype

Activation = Literal["silu", "gelu_pytorch_tanh"]
MAX_HEAD_SIZE, MAX_EXPERTS = 256, 1024
_ROPE_DEFAULTS = ("rope_theta", "original_max_position_embeddings")  # those that a family may have


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    context: int
    rope: Rope
    windows: tuple[int | None, ...]  # each layer's sliding window in tokens; None is full attention
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    dtype: Dtype
    activation: Activation = "silu"
    sliding_rope: Rope | None = None  # for the layers that have a window, if it differs
    layers_without_rope: tuple[int, ...] = ()
    post_norms: bool = False  # each block's output is normalised before it is added to the residual
    norm_offset: float = 0.0  # added to every norm's weights
    embedding_multiplier: float = 1.0
    score_multiplier: float = 1.0  # on attention scores, beyond the usual 1 / sqrt(head size)
    residual_multiplier: float = 1.0  # on each block's output
    logits_divisor: float = 1.0
    routed_layers: tuple[int, ...] = ()  # those whose feed-forward block is a mixture of experts
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate: int = 0
    renormalize_experts: bool = True  # the weights of a token's experts are scaled to add up to 1
    stored_format: StoredFormat | None = None  # of a quantized checkpoint

    def resolve_max_model_len(self, max_model_len: int | None) -> int:
        if max_model_len and max_model_len > self.context:
            raise KvbatonError(f"--max-model-len {max_model_len} is more than this model's {self.context}.")
        return max_model_len or self.context

    @cached_property
    def cache(self) -> CacheSpec:
        keeps = (KeepWindow(window) if window else KeepAll() for window in self.windows)
        return CacheSpec.of({i: LayerCache(self.kv_heads, self.head_size, k) for i, k in enumerate(keeps)})

    @property
    def parameters(self) -> int:
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        embedding_rows = self.vocabulary * (1 if self.tied_embeddings else 2)
        num_routed, routed = len(self.routed_layers), self.experts * (3 * self.expert_intermediate + 1)
        feed_forward = (self.layers - num_routed) * 3 * self.intermediate + num_routed * routed
        return self.hidden * (self.layers * attention + feed_forward + embedding_rows)


class _ConfigJson(BaseModel):
    """The keys that kvbaton reads besides RoPE's, under old and new names, with transformers' defaults."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    hidden_act: str = "silu"
    hidden_activation: str | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # Granite's
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    # Gemma's
    query_pre_attn_scalar: PositiveFloat = 1.0
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = False
    # Of a mixture of experts
    num_experts: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    # SmolLM3's
    no_rope_layers: list[int] | None = None  # 1 for each layer that does have RoPE
    no_rope_layer_interval: PositiveInt = 4


def parse_config(raw: dict[str, Any], max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` matters only to LongRoPE."""
    raw = _text_config(raw)
    family = FAMILIES[raw["model_type"]]
    try:
        config = _ConfigJson.model_validate({**family.defaults, **raw})
        without_rope = _layers_without_rope(config) if family.skips_rope else ()
        windows = _windows(family, config, without_rope)
        rope, sliding_rope = _ropes(raw, family, windows, config.max_position_embeddings, max_model_len)
    except ValidationError as error:
        raise KvbatonError("config.json: {}: {}.".format(*first_validation_error(error))) from None

    kv_heads = config.num_key_value_heads or config.num_attention_heads
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    dtype = config.dtype or config.torch_dtype or "float32"
    activation = config.hidden_activation if family.gemma_layers else config.hidden_act
    _require("the activation", activation, *get_args(Activation))
    _require("dtype", dtype, *get_args(Dtype))
    _require("mlp_bias", config.mlp_bias, False)
    _require("attn_logit_softcapping", config.attn_logit_softcapping, None)
    _require("final_logit_softcapping", config.final_logit_softcapping, None)
    _require("use_bidirectional_attention", bool(config.use_bidirectional_attention), False)
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        raise KvbatonError(f"A head size of {head_size} is not supported: only even ones to {MAX_HEAD_SIZE}.")
    if config.num_attention_heads % kv_heads:
        raise KvbatonError(
            f"config.json: {kv_heads} KV heads do not divide {config.num_attention_heads} heads."
        )
    for each in filter(None, (rope, sliding_rope)):
        _check_rope(each, family, head_size)
    # A config that was extended with YaRN often keeps its original max_position_embeddings.
    extended = int(rope.factor * rope.original_max_position_embeddings) if rope.type == "yarn" else 0
    return ModelConfig(
        family=raw["model_type"],
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        query_heads=config.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.rms_norm_eps,
        context=max(config.max_position_embeddings, extended),
        rope=rope,
        windows=windows,
        qkv_bias=family.qkv_bias or config.attention_bias,
        output_bias=config.attention_bias and not family.qkv_bias,
        qk_norm=family.qk_norm,
        tied_embeddings=config.tie_word_embeddings,
        dtype=dtype,  # type: ignore[arg-type]
        activation=activation,  # type: ignore[arg-type]
        sliding_rope=sliding_rope,
        layers_without_rope=without_rope,
        stored_format=parse_quantization(raw.get("quantization_config") or raw.get("compression_config")),
        **_scaling(family, config, head_size),
        **(_experts(config) if family.experts else {}),
    )


def _text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Checks the kind of model. For a multimodal one, returns the config of its text model."""
    kind = raw.get("model_type")
    _require("model_type", kind, *FAMILIES, *MULTIMODAL)
    architecture, text_kind = MULTIMODAL.get(str(kind)) or (FAMILIES[str(kind)].architecture, kind)
    if raw.get("architectures") and architecture not in raw["architectures"]:
        _require("the architecture", raw["architectures"][0], architecture)
    if kind == text_kind:
        return raw
    if not isinstance(raw.get("text_config"), dict):
        raise KvbatonError(f"config.json: a {kind} model needs a text_config.")
    text, agreed = (
        raw["text_config"],
        ("quantization_config", "rope_theta", "rope_scaling", "rope_parameters"),
    )
    for key in agreed:
        if raw.get(key) and text.get(key) and raw[key] != text[key]:
            raise KvbatonError(
                f"config.json: {key} differs from text_config's. Remove the one that is wrong."
            )
    shared = ("dtype", "torch_dtype", "tie_word_embeddings", *agreed)
    outer = {key: raw[key] for key in shared if raw.get(key) is not None}
    return {**text, **outer, "model_type": text_kind}


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise KvbatonError(f"config.json: {what} {value} is not supported, only {one_of(supported)}.")


def _ropes(
    raw: dict[str, Any],
    family: Family,
    windows: tuple[int | None, ...],
    context: int,
    max_model_len: int | None,
) -> tuple[Rope, Rope | None]:
    """The model's RoPE, and that of its sliding layers if it is another."""

    def rope_of(layer_type: str) -> Rope:
        is_local = family.gemma_layers and layer_type == "sliding_attention"
        given = gather_rope(raw, layer_type, is_local)
        defaults = {key: family.defaults[key] for key in _ROPE_DEFAULTS if key in family.defaults}
        return parse_rope(given if is_local else defaults | given, context, max_model_len)

    in_use = [each for each, used in zip(LAYER_TYPES, (not all(windows), any(windows)), strict=True) if used]
    first, *others = map(rope_of, in_use)
    listed = [each for each in LAYER_TYPES if (raw.get("rope_parameters") or {}).get(each)]
    for missing in set(in_use).difference(listed) if listed and not family.gemma_layers else ():
        raise KvbatonError(f"config.json: rope_parameters has {listed[0]}, but not {missing}. Add that.")
    return first, next((each for each in others if each != first), None)


def _check_rope(rope: Rope, family: Family, head_size: int) -> None:
    if not family.partial_rope:
        _require("partial_rotary_factor", rope.partial_rotary_factor, 1.0)
    if (rotated := rope.rotated_channels(head_size)) % 2 or not rotated:
        raise KvbatonError(
            f"config.json: partial_rotary_factor leaves {rotated} channels, not pairs of them."
        )
    if rope.type == "longrope" and len(rope.frequency_factors) != rotated // 2:
        raise KvbatonError(f"config.json: short_factor and long_factor must each have {rotated // 2} values.")


def _layers_without_rope(config: _ConfigJson) -> tuple[int, ...]:
    layers, listed = range(config.num_hidden_layers), config.no_rope_layers
    if listed is None:
        return tuple(i for i in layers if (i + 1) % config.no_rope_layer_interval == 0)
    if len(listed) < len(layers):
        raise KvbatonError(f"config.json: no_rope_layers has {len(listed)} of {len(layers)} layers.")
    return tuple(i for i in layers if not listed[i])


def _windows(family: Family, config: _ConfigJson, without_rope: tuple[int, ...]) -> tuple[int | None, ...]:
    layers, rule = range(config.num_hidden_layers), family.sliding_window
    is_enabled = rule == "always" or (rule != "never" and config.use_sliding_window)
    if not (is_enabled and config.sliding_window):
        if "sliding_attention" in (config.layer_types or ()):
            raise KvbatonError(
                "config.json: layer_types has sliding_attention, but by model_type, use_sliding_window or "
                "sliding_window the model has no window. Correct the one that is wrong."
            )
        sliding = [False for _ in layers]
    elif config.layer_types is not None:
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    elif rule in ("always", "if enabled"):
        sliding = [True for _ in layers]
    elif rule == "last layers":
        sliding = [i >= config.max_window_layers for i in layers]
    elif rule == "most layers":
        sliding = [(i + 1) % config.sliding_window_pattern > 0 for i in layers]
    else:
        sliding = [i in without_rope for i in layers]
    if len(sliding) != len(layers):
        raise KvbatonError(f"config.json: layer_types has {len(sliding)} of {len(layers)} layers.")
    return tuple(config.sliding_window if each else None for each in sliding)


def _scaling(family: Family, config: _ConfigJson, head_size: int) -> dict[str, Any]:
    """The fields of `ModelConfig` that scale or normalise a part of the model."""
    if family.multipliers:
        return {
            "embedding_multiplier": config.embedding_multiplier,
            "score_multiplier": config.attention_multiplier * head_size**0.5,
            "residual_multiplier": config.residual_multiplier,
            "logits_divisor": config.logits_scaling,
        }
    if family.gemma_layers:
        return {
            "post_norms": True,
            "norm_offset": 1.0,
            "embedding_multiplier": config.hidden_size**0.5,
            "score_multiplier": (head_size / config.query_pre_attn_scalar) ** 0.5,
        }
    return {}


def _experts(config: _ConfigJson) -> dict[str, Any]:
    count, per_token = config.num_experts or config.num_local_experts, config.num_experts_per_tok
    if not per_token <= count <= MAX_EXPERTS:
        limits = f"from num_experts_per_tok ({per_token}) to {MAX_EXPERTS}"
        raise KvbatonError(f"config.json: {count} experts are not supported, only {limits}.")
    step, dense = config.decoder_sparse_step, config.mlp_only_layers or ()
    return {
        "routed_layers": tuple(i for i in range(step - 1, config.num_hidden_layers, step) if i not in dense),
        "experts": count,
        "experts_per_token": per_token,
        "expert_intermediate": config.moe_intermediate_size or config.intermediate_size,
        "renormalize_experts": config.norm_topk_prob,
    }
