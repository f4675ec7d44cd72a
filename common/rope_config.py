"""Reads a config's RoPE parameters. engine/models/rope.py computes the rotations."""

import math
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from kvbaton.common.errors import KvbatonError, one_of

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


class Rope(BaseModel, frozen=True):
    type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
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


class _Extensions(BaseModel):
    """The keys from which YaRN's and LongRoPE's values are derived."""

    mscale: float = 0
    mscale_all_dim: float = 0
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()


def parse_rope(parameters: dict[str, Any], context: int, max_model_len: int | None) -> Rope:
    """`context` is the config's max_position_embeddings. Raises pydantic's error for a malformed value."""
    given = {key: value for key, value in parameters.items() if value is not None}
    rope, more = Rope.model_validate(given), _Extensions.model_validate(given)
    # Early Phi-3 checkpoints have other names for LongRoPE.
    kind = "longrope" if more.long_factor and rope.type in ("su", "yarn") else rope.type
    if kind not in ROPE_TYPES:
        raise KvbatonError(f"config.json: the RoPE type {kind} is not supported, only {one_of(ROPE_TYPES)}.")
    if kind in ("default", "linear"):
        return rope.model_copy(update={"attention_factor": 1.0})
    original = (
        rope.original_max_position_embeddings if "original_max_position_embeddings" in given else context
    )
    factor = rope.factor if "factor" in given else context / original
    derived: dict[str, object] = {
        "type": kind,
        "original_max_position_embeddings": original,
        "factor": factor,
    }
    if kind == "longrope":
        # transformers switches when a sequence grows past the original context. A prefix's KV would then
        # depend on what follows it, so the choice is made once.
        is_long = (max_model_len or context) > original
        derived["frequency_factors"] = more.long_factor if is_long else more.short_factor
    if kind == "llama3" or "attention_factor" not in given:
        derived["attention_factor"] = _attention_factor(kind, max(factor, 1), original, more)
    return rope.model_copy(update=derived)


def _attention_factor(kind: str, factor: float, original: int, more: _Extensions) -> float:
    if kind == "longrope":
        return math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    if kind != "yarn":
        return 1.0
    growth = 0.1 * math.log(factor)
    if more.mscale and more.mscale_all_dim:
        return (1 + more.mscale * growth) / (1 + more.mscale_all_dim * growth)
    return 1 + growth
