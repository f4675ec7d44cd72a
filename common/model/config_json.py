"""Reads the keys of config.json into specifications, and refuses values that cannot be served."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast, get_args

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from kvbaton.common.errors import KvbatonError, one_of
from kvbaton.common.model.attention import Attention
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.feed_forward import Activation, Dense, GatedActivation, MlpNames, Routed
from kvbaton.common.model.layers import FeedForward, LayerSpec, Mixer, NormNames
from kvbaton.common.model.quantized import parse_quantization
from kvbaton.common.model.rope import LAYER_TYPES, Rope, gather_rope, parse_rope
from kvbaton.common.setting_types import Dtype

MAX_HEAD_SIZE, MAX_EXPERTS = 512, 1024
# Those that a family may have.
_ROPE_DEFAULTS = ("rope_theta", "original_max_position_embeddings", "partial_rotary_factor")
_Keys = TypeVar("_Keys", bound=BaseModel)
_Item = TypeVar("_Item")

Windows = Sequence[int | None]  # each layer's sliding window in tokens; None is full attention


class ConfigJson(BaseModel):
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
    layer_types: list[str] | None = None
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
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    # SmolLM3's
    no_rope_layers: list[int] | None = None  # 1 for each layer that does have RoPE
    no_rope_layer_interval: PositiveInt = 4


class ConfigReader:
    """The steps from which a family makes its model. Each list that they return has an item for each layer.

    They raise pydantic's error for a malformed value.
    """

    def __init__(
        self, raw: dict[str, Any], defaults: Mapping[str, object], max_model_len: int | None
    ) -> None:
        self._raw, self._defaults, self._max_model_len = raw, defaults, max_model_len
        self.keys = keys = self.more_keys(ConfigJson)
        self.layers = range(keys.num_hidden_layers)
        self.head_size = size = keys.head_dim or keys.hidden_size // keys.num_attention_heads
        require("mlp_bias", keys.mlp_bias, False)
        require("attn_logit_softcapping", keys.attn_logit_softcapping, None)
        require("final_logit_softcapping", keys.final_logit_softcapping, None)
        require("use_bidirectional_attention", bool(keys.use_bidirectional_attention), False)
        if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
            raise KvbatonError(f"A head size of {size} is not supported: only even ones to {MAX_HEAD_SIZE}.")

    def more_keys(self, keys: type[_Keys]) -> _Keys:
        return keys.model_validate({**self._defaults, **self._raw})

    def with_keys(self, changed: Mapping[str, object]) -> "ConfigReader":
        """For the layers in which some keys have other values."""
        return ConfigReader({**self._raw, **changed}, self._defaults, self._max_model_len)

    def rope_keys(self) -> dict[str, Any]:
        return gather_rope(self._raw, "full_attention", is_local=False)

    def listed_layer_types(self) -> list[str] | None:
        return self.for_each_layer("layer_types", self.keys.layer_types)

    def for_each_layer(self, key: str, listed: list[_Item] | None) -> list[_Item] | None:
        if listed is not None and len(listed) != len(self.layers):
            raise KvbatonError(f"config.json: {key} has {len(listed)} of {len(self.layers)} layers.")
        return listed

    def windows(self, enabled: bool, is_sliding: Callable[[int], bool] = lambda layer: True) -> Windows:
        """`is_sliding` is the family's rule, for a config that does not list its layer_types."""
        window, listed = self.keys.sliding_window, self.keys.layer_types
        for each in listed or ():
            require("in layer_types,", each, *LAYER_TYPES)
        if not (enabled and window):
            if "sliding_attention" in (listed or ()):
                raise KvbatonError(
                    "config.json: layer_types has sliding_attention, but by model_type, use_sliding_window "
                    "or sliding_window the model has no window. Correct the one that is wrong."
                )
            return [None for _ in self.layers]
        if (listed := self.listed_layer_types()) is None:
            return [window if is_sliding(layer) else None for layer in self.layers]
        return [window if kind == "sliding_attention" else None for kind in listed]

    def ropes(self, windows: Windows, partial: bool = False, local: bool = False) -> list[Rope]:
        """A `partial` RoPE may rotate only a head's first channels. For `local`, see `gather_rope`."""
        types = ["sliding_attention" if window else "full_attention" for window in windows]
        by_type = {
            each: self._rope(each, partial, local and each == "sliding_attention")
            for each in sorted(set(types))
        }
        listed = [each for each in LAYER_TYPES if (self._raw.get("rope_parameters") or {}).get(each)]
        for missing in set(types).difference(listed) if listed and not local else ():
            raise KvbatonError(f"config.json: rope_parameters has {listed[0]}, but not {missing}. Add that.")
        return [by_type[each] for each in types]

    def attention(
        self, windows: Windows | None = None, ropes: Sequence[Rope | None] | None = None, **fields: Any
    ) -> list[Attention]:
        keys, windows = self.keys, windows or self.windows(enabled=False)
        heads, kv_heads = keys.num_attention_heads, keys.num_key_value_heads or keys.num_attention_heads
        if heads % kv_heads:
            raise KvbatonError(f"config.json: {kv_heads} KV heads do not divide {heads} heads.")
        fields = {"qkv_bias": keys.attention_bias, "output_bias": keys.attention_bias} | fields
        return [
            Attention(keys.hidden_size, heads, kv_heads, self.head_size, rope, window, **fields)
            for rope, window in zip(ropes or self.ropes(windows), windows, strict=True)
        ]

    def dense(self, activation_key: str = "hidden_act", **fields: Any) -> list[Dense]:
        activation = getattr(self.keys, activation_key)
        require("the activation", activation, *get_args(GatedActivation))
        block = Dense(self.keys.hidden_size, self.keys.intermediate_size, activation, **fields)
        return [block for _ in self.layers]

    def routed(self, router_name: str, names: MlpNames, **fields: Any) -> list[FeedForward]:
        """The config may keep some layers dense."""
        dense = self.dense()
        routed = self.mixture(router_name, names, dense[0].activation, **fields)
        step, only_dense = self.keys.decoder_sparse_step, self.keys.mlp_only_layers or ()
        return [dense[i] if (i + 1) % step or i in only_dense else routed for i in self.layers]

    def mixture(self, router_name: str, names: MlpNames, activation: Activation, **fields: Any) -> Routed:
        """One layer's block."""
        keys = self.keys
        count, top_k = keys.num_experts or keys.num_local_experts, keys.num_experts_per_tok
        if not top_k:
            raise KvbatonError("config.json: num_experts_per_tok is 0, but the model has experts.")
        if not top_k <= count <= MAX_EXPERTS:
            limits = f"from num_experts_per_tok ({top_k}) to {MAX_EXPERTS}"
            raise KvbatonError(f"config.json: {count} experts are not supported, only {limits}.")
        sizes = keys.hidden_size, keys.moe_intermediate_size or keys.intermediate_size, count, top_k
        routed = Routed(*sizes, router_name, names, activation, keys.norm_topk_prob, **fields)
        if scores := routed.sigmoid:
            size, rest = divmod(count, scores.groups)
            if rest or size < 2 or not top_k <= scores.top_groups * size <= count:
                raise KvbatonError(
                    f"config.json: {top_k} of {count} experts cannot be chosen from {scores.top_groups} of "
                    f"{scores.groups} equal groups of two or more. Correct topk_group or n_group."
                )
        return routed

    def granite_experts(self, **fields: Any) -> list[FeedForward]:
        names = MlpNames(("block_sparse_moe.input_linear",) * 2, "block_sparse_moe.output_linear")
        return self.routed("block_sparse_moe.router.layer", names, **fields)

    @property
    def granite_score_multiplier(self) -> float:
        return self.keys.attention_multiplier * float(self.head_size**0.5)

    @property
    def granite_multipliers(self) -> dict[str, float]:
        return {
            "embedding_multiplier": self.keys.embedding_multiplier,
            "residual_multiplier": self.keys.residual_multiplier,
            "logits_divisor": self.keys.logits_scaling,
        }

    def model(
        self,
        mixers: Sequence[Mixer],
        feed_forwards: Sequence[FeedForward],
        *norms: NormNames,
        **fields: Any,
    ) -> ModelConfig:
        keys, raw = self.keys, self._raw
        dtype = keys.dtype or keys.torch_dtype or "float32"
        require("dtype", dtype, *get_args(Dtype))
        return ModelConfig(
            family=raw["model_type"],
            vocabulary=keys.vocab_size,
            hidden=keys.hidden_size,
            layers=tuple(LayerSpec(*blocks, *norms) for blocks in zip(mixers, feed_forwards, strict=True)),
            context=max(keys.max_position_embeddings, _extended_context(mixers)),
            dtype=cast(Dtype, dtype),
            tied_embeddings=keys.tie_word_embeddings,
            norm_eps=keys.rms_norm_eps,
            stored_format=parse_quantization(raw.get("quantization_config") or raw.get("compression_config")),
            **fields,
        )

    def _rope(self, layer_type: str, partial: bool, is_local: bool) -> Rope:
        given = gather_rope(self._raw, layer_type, is_local)
        defaults = {key: self._defaults[key] for key in _ROPE_DEFAULTS if key in self._defaults}
        context = self.keys.max_position_embeddings
        rope = parse_rope(given if is_local else defaults | given, context, self._max_model_len)
        if not partial:
            require("partial_rotary_factor", rope.partial_rotary_factor, 1.0)
        pairs, odd = divmod(rotated := rope.rotated_channels(self.head_size), 2)
        if odd or not pairs:
            raise KvbatonError(
                f"config.json: partial_rotary_factor leaves {rotated} channels, not pairs of them."
            )
        if rope.type == "longrope" and len(rope.frequency_factors) != pairs:
            raise KvbatonError(f"config.json: short_factor and long_factor must each have {pairs} values.")
        return rope


def require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise KvbatonError(f"config.json: {what} {value} is not supported, only {one_of(supported)}.")


def renamed(raw: Mapping[str, Any], **usual_names: str) -> dict[str, Any]:
    """As in transformers, a key under the family's own name replaces one under the usual name."""
    return {**raw, **{usual: raw[own] for own, usual in usual_names.items() if raw.get(own) is not None}}


def _extended_context(mixers: Sequence[Mixer]) -> int:
    """A config that was extended with YaRN often keeps its original max_position_embeddings.

    The layers with full attention decide, if there are any.
    """
    rope = min(mixers, key=lambda mixer: (not mixer.rope, bool(mixer.window))).rope
    return int(rope.factor * rope.original_max_position_embeddings) if rope and rope.type == "yarn" else 0
