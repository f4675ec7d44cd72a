"""Gemma 4's text models, with the keys of config.json that only they have. families.py has their rows."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.attention import Attention
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.config_json import ConfigReader, Windows, renamed, require
from kvbaton.common.model.feed_forward import Dense, DenseAndRouted, MlpNames
from kvbaton.common.model.layers import FeedForward, NormNames
from kvbaton.common.model.per_layer_input import PerLayerInput

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _LayerKeys(BaseModel, frozen=True, extra="forbid"):
    """Those that may differ among the layers."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class _Keys(BaseModel):
    # The published configs have the first two. transformers writes the third in their place.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _LayerKeys] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    hidden_size_per_layer_input: NonNegativeInt | None = None
    vocab_size_per_layer_input: int = 262144
    logits_cap: PositiveFloat | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


def gemma4(c: ConfigReader) -> ModelConfig:
    keys, hidden = c.more_keys(_Keys), c.keys.hidden_size
    windows = c.windows(True, lambda layer: (layer + 1) % 6 > 0 and layer != c.layers[-1])
    if windows[-1]:  # transformers would change it without an error
        raise KvbatonError("config.json: the last of layer_types must be full_attention. Correct it.")
    mixers, per_layer_input = _attention(c, keys, windows), None
    if size := keys.hidden_size_per_layer_input:
        require("vocab_size_per_layer_input", keys.vocab_size_per_layer_input, c.keys.vocab_size)
        per_layer_input = PerLayerInput(hidden, size, keys.hidden_activation)
    model = c.model(
        mixers,
        [_feed_forward(c, keys, shares_kv=each.source_layer is not None) for each in mixers],
        NormNames("input_layernorm", "post_attention_layernorm"),
        NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        embedding_multiplier=hidden**0.5,
        logits_cap=keys.logits_cap,
    )
    layers = (replace(x, per_layer_input=per_layer_input, scalar_name="layer_scalar") for x in model.layers)
    return replace(model, layers=tuple(layers))


def _attention(c: ConfigReader, keys: _Keys, windows: Windows) -> list[Attention]:
    """The last layers may use the KV of the last earlier one that has the same window."""
    mixers, first_sharing = list[Attention](), len(windows) - keys.num_kv_shared_layers
    for layer, window in enumerate(windows):
        own = c.with_keys(_layer_keys(keys, layer, window).model_dump(exclude_none=True))
        (mixer,) = own.attention(
            [window],
            own.ropes([window], partial=not window),
            qk_norm=True,
            v_norm=True,
            values_from_keys=keys.attention_k_eq_v and not window,
            score_multiplier=own.head_size**0.5,
        )
        if layer >= first_sharing:
            if not (sources := [index for index in range(first_sharing) if mixers[index] == mixer]):
                raise KvbatonError(
                    f"config.json: by num_kv_shared_layers, layer {layer} shares KV, but no earlier layer of "
                    "its type has any. Correct that or layer_types."
                )
            mixer = replace(mixer, source_layer=sources[-1])
        mixers.append(mixer)
    return mixers


def _layer_keys(keys: _Keys, layer: int, window: int | None) -> _LayerKeys:
    if keys.per_layer_config is not None:
        return keys.per_layer_config.get(layer, _LayerKeys())
    heads = keys.num_global_key_value_heads if keys.attention_k_eq_v else None
    return _LayerKeys() if window else _LayerKeys(head_dim=keys.global_head_dim, num_key_value_heads=heads)


def _feed_forward(c: ConfigReader, keys: _Keys, shares_kv: bool) -> FeedForward:
    size = c.keys.intermediate_size * (2 if keys.use_double_wide_mlp and shares_kv else 1)
    dense = Dense(c.keys.hidden_size, size, keys.hidden_activation)
    if not keys.enable_moe_block:
        return dense
    names, scales = MlpNames.within("experts.{}"), ("router.scale", "router.per_expert_scale")
    routed = c.mixture("router.proj", names, keys.hidden_activation, router_scale_names=scales)
    norms = "post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"
    return DenseAndRouted(dense, routed, *norms)


def respell(raw: dict[str, Any]) -> dict[str, Any]:
    """With `vision`, only a picture's tokens see later ones."""
    raw = renamed(raw, top_k_experts="num_experts_per_tok", expert_intermediate_size="moe_intermediate_size")
    return raw | {
        "rope_parameters": raw.get("rope_parameters") or _ROPES,
        "use_bidirectional_attention": raw.get("use_bidirectional_attention") not in (None, "vision"),
        "logits_cap": raw.get("final_logit_softcapping"),
        "final_logit_softcapping": None,
    }
