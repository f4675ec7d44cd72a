"""Reads a config's RoPE parameters. engine/models/rope.py computes the rotations."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from kvbaton.common.errors import KvbatonError, excerpt, one_of

LAYER_TYPES = ("full_attention", "sliding_attention")
# M-RoPE gives a token three positions. For text they are equal, so it is plain RoPE.
_COMMON_KEYS = """rope_type rope_theta partial_rotary_factor original_max_position_embeddings finetuned
    mrope_section mrope_interleaved"""
_KEYS_BY_TYPE = {
    "default": "",
    "linear": "factor",
    "proportional": "factor",  # its partial_rotary_factor keeps the highest of a whole head's frequencies
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor attn_factor mscale mscale_all_dim beta_fast beta_slow truncate",
    "longrope": "factor attention_factor short_factor long_factor short_mscale long_mscale",
}
# With these values, a key changes nothing in a type that does not use it. Nor does any other that is false.
_NEUTRAL = dict.fromkeys(["factor", "attention_factor", "attn_factor", "mscale", "extrapolation_factor"], 1)
_NEUTRAL |= {"mscale_all_dim": 0, "beta_fast": 32, "beta_slow": 1, "apply_yarn_scaling": True}


class Rope(BaseModel, frozen=True, allow_inf_nan=False):
    type: str = Field("default", validation_alias="rope_type")
    theta: PositiveFloat = Field(10000.0, validation_alias="rope_theta")
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    attention_factor: PositiveFloat = 1.0  # multiplies the rotated channels of queries and keys
    beta_fast: PositiveFloat = 32.0  # these three are YaRN's
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    frequency_factors: tuple[PositiveFloat, ...] = ()  # LongRoPE's, one for each pair of rotated channels

    def rotated_channels(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)


class RopeTable(NamedTuple):
    """All that decides a table of rotations. It has `channels` float32 values for each position."""

    rope: Rope | None
    channels: int
    score_multiplier: float = 1.0


class _Extensions(BaseModel, allow_inf_nan=False):
    """The keys from which YaRN's and LongRoPE's values are derived."""

    attn_factor: PositiveFloat = 1.0  # multiplies YaRN's own attention factor
    mscale: float = 0
    mscale_all_dim: float = 0
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    short_mscale: PositiveFloat | None = None  # LongRoPE's attention factor with its short factors
    long_mscale: PositiveFloat | None = None


def gather_rope(raw: Mapping[str, Any], layer_type: str, is_local: bool) -> dict[str, Any]:
    """One layer type's parameters, from every place in a config that may have some.

    Gemma's sliding layers are `is_local`: they have their own theta, and not the shared scaling.
    """
    values, places = dict[str, Any](), dict[str, str]()
    for place, key, value in _entries(raw, layer_type, is_local):
        if value is None:
            continue
        # transformers writes the type `default` by itself, so a scaling that was added later replaces it.
        if values.get(key, value) != value and (key, values[key]) != ("rope_type", "default"):
            raise KvbatonError(
                f"config.json: {places[key]} is {excerpt(values[key])}, but {place} is {excerpt(value)}. "
                "Remove the one that is wrong."
            )
        values[key], places[key] = value, place
    return values


def _entries(raw: Mapping[str, Any], layer_type: str, is_local: bool) -> Iterator[tuple[str, str, Any]]:
    """Each value's place in the config, its key, and the value."""
    theta = "rope_local_base_freq" if is_local else "rope_theta"
    yield theta, "rope_theta", raw.get(theta)
    for key in ("partial_rotary_factor", "original_max_position_embeddings"):
        yield key, key, raw.get(key)
    for name in ("rope_parameters", "rope_scaling"):
        given = _object(name, raw.get(name))
        shared = {key: value for key, value in given.items() if key not in LAYER_TYPES and not is_local}
        own = _object(f"{name}.{layer_type}", given.get(layer_type))
        for place, section in ((name, shared), (f"{name}.{layer_type}", own)):
            for key in sorted(section):  # which puts rope_type before type, its old name
                value = section[key]
                if key not in ("rope_type", "type"):
                    yield f"{place}.{key}", key, value
                else:  # early Phi-3 checkpoints have other names for LongRoPE
                    is_longrope = section.get("long_factor") and value in ("su", "yarn")
                    yield f"{place}.{key}", "rope_type", "longrope" if is_longrope else value


def _object(place: str, value: object) -> dict[str, Any]:
    if not isinstance(value := value or {}, dict):
        raise KvbatonError(f"config.json: {place} must be an object.")
    return value


def parse_rope(given: dict[str, Any], context: int, max_model_len: int | None) -> Rope:
    """`context` is the config's max_position_embeddings. Raises pydantic's error for a malformed value."""
    rope, more = Rope.model_validate(given), _Extensions.model_validate(given)
    _check_keys(rope.type, given, context)
    if rope.type in ("default", "linear", "proportional"):
        return rope
    original = (
        rope.original_max_position_embeddings if "original_max_position_embeddings" in given else context
    )
    factor = rope.factor if "factor" in given else context / original
    derived: dict[str, object] = {"original_max_position_embeddings": original, "factor": factor}
    # transformers switches when a sequence grows past the original context. A prefix's KV would then
    # depend on what follows it, so the choice is made once.
    is_long, implied = (max_model_len or context) > original, None
    if rope.type == "longrope":
        derived["frequency_factors"] = more.long_factor if is_long else more.short_factor
        implied = more.long_mscale if is_long else more.short_mscale
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    elif rope.type == "yarn":
        growth = 0.1 * math.log(max(factor, 1))
        usual, implied = 1 + growth, _implied_by_yarn(growth, more)
    else:
        usual = 1.0
    if "attention_factor" not in given:
        derived["attention_factor"] = implied or usual
    elif implied and not math.isclose(implied, rope.attention_factor, rel_tol=1e-3):
        others = ", ".join(key for key in given if key == "attn_factor" or "mscale" in key)
        raise KvbatonError(
            f"config.json: RoPE's attention_factor is {rope.attention_factor}, but by {others} it is "
            f"{implied:.4g}. Remove the one that is wrong."
        )
    return rope.model_copy(update=derived)


def _check_keys(kind: str, given: dict[str, Any], context: int) -> None:
    if kind not in _KEYS_BY_TYPE:
        raise KvbatonError(
            f"config.json: the RoPE type {kind} is not supported, only {one_of(_KEYS_BY_TYPE)}."
        )
    known = f"{_COMMON_KEYS} {_KEYS_BY_TYPE[kind]}".split()
    neutral = _NEUTRAL | {"max_position_embeddings": context}
    for key, value in given.items():
        if key not in known and (value != neutral[key] if key in neutral else value):
            raise KvbatonError(
                f"config.json: {key}: {excerpt(value)} is not supported with the RoPE type {kind}. "
                "Correct rope_type, or remove the key if the model does not need it."
            )
    if kind in ("linear", "llama3") and "factor" not in given:
        raise KvbatonError(f"config.json: the RoPE type {kind} needs a factor. Add the model's.")


def _implied_by_yarn(growth: float, more: _Extensions) -> float | None:
    """The attention factor that attn_factor, mscale and mscale_all_dim give. None if they change nothing."""
    if more.mscale and more.mscale_all_dim:
        return more.attn_factor * (1 + more.mscale * growth) / (1 + more.mscale_all_dim * growth)
    if more.mscale_all_dim or more.mscale not in (0, 1):  # libraries disagree on what one alone means
        raise KvbatonError(
            "config.json: RoPE has only one of mscale and mscale_all_dim. Give both, or attention_factor."
        )
    return None if more.attn_factor == 1 else more.attn_factor * (1 + growth)
