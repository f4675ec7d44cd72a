"""Reads config.json into one description of a decoder, and refuses what cannot be served."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from kvbaton.common.errors import KvbatonError, first_validation_error, one_of

Dtype = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[str, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1}  # fp8 is only for KV
MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Family:
    architecture: str
    qkv_bias: bool = False
    qk_norm: bool = False
    head_size: int | None = None  # used if the config has no head_dim; None means hidden size / heads
    sliding_window: Literal["never", "always", "if enabled"] = "never"


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", sliding_window="always"),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, sliding_window="if enabled"),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True, head_size=128, sliding_window="if enabled"),
}


class Rope(BaseModel, frozen=True):
    type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    theta: PositiveFloat = Field(10000.0, validation_alias="rope_theta")
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    partial_rotary_factor: float = 1.0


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

    def resolve_max_model_len(self, max_model_len: int | None) -> int:
        if max_model_len and max_model_len > self.context:
            raise KvbatonError(f"--max-model-len {max_model_len} is more than this model's {self.context}.")
        return max_model_len or self.context

    @property
    def parameters(self) -> int:
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_size
        embedding_rows = self.vocabulary * (1 if self.tied_embeddings else 2)
        return self.hidden * (self.layers * (attention + 3 * self.intermediate) + embedding_rows)


class _ConfigJson(BaseModel):
    """The keys that kvbaton reads, under their old and new names, with transformers' defaults."""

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
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float = 1.0
    sliding_window: PositiveInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = _family(raw)
    try:
        config = _ConfigJson.model_validate(raw)
        legacy_rope = {"rope_theta": config.rope_theta, "partial_rotary_factor": config.partial_rotary_factor}
        rope = Rope.model_validate(legacy_rope | (config.rope_scaling or config.rope_parameters or {}))
    except ValidationError as error:
        raise KvbatonError("config.json: {}: {}.".format(*first_validation_error(error))) from None

    kv_heads = config.num_key_value_heads or config.num_attention_heads
    head_size = config.head_dim or family.head_size or config.hidden_size // config.num_attention_heads
    dtype = config.dtype or config.torch_dtype or "float32"
    _require("hidden_act", config.hidden_act, "silu")
    _require("mlp_bias", config.mlp_bias, False)
    _require("the RoPE type", rope.type, "default", "linear", "llama3")
    _require("partial_rotary_factor", rope.partial_rotary_factor, 1.0)
    _require("dtype", dtype, *get_args(Dtype))
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        raise KvbatonError(f"A head size of {head_size} is not supported: only even ones to {MAX_HEAD_SIZE}.")
    if config.num_attention_heads % kv_heads:
        raise KvbatonError(
            f"config.json: {kv_heads} KV heads do not divide {config.num_attention_heads} heads."
        )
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
        context=config.max_position_embeddings,
        rope=rope,
        windows=_windows(family, config),
        qkv_bias=family.qkv_bias or config.attention_bias,
        output_bias=config.attention_bias and not family.qkv_bias,
        qk_norm=family.qk_norm,
        tied_embeddings=config.tie_word_embeddings,
        dtype=dtype,  # type: ignore[arg-type]
    )


def _family(raw: dict[str, Any]) -> Family:
    _require("model_type", raw.get("model_type"), *FAMILIES)
    family = FAMILIES[raw["model_type"]]
    if raw.get("architectures") and family.architecture not in raw["architectures"]:
        _require("the architecture", raw["architectures"][0], family.architecture)
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "quantized")
        raise KvbatonError(f"{method} checkpoints are not supported. Use the model's unquantized weights.")
    return family


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise KvbatonError(f"config.json: {what} {value} is not supported, only {one_of(supported)}.")


def _windows(family: Family, config: _ConfigJson) -> tuple[int | None, ...]:
    layers = range(config.num_hidden_layers)
    if family.sliding_window == "always":
        return tuple(config.sliding_window for _ in layers)
    if family.sliding_window == "never" or not config.use_sliding_window:
        return tuple(None for _ in layers)
    if config.layer_types is None:
        return tuple(config.sliding_window if i >= config.max_window_layers else None for i in layers)
    if len(config.layer_types) != len(layers):
        raise KvbatonError(f"config.json: layer_types has {len(config.layer_types)} of {len(layers)} layers.")
    return tuple(
        config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
    )
