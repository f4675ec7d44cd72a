"""Rotary position embeddings, as a table that the attention kernels read.

The kernels rotate channel i of a head with channel i + head size / 2, in queries and keys alike. All that a
model does differently is put into the table, or into the order of its channels.
"""

import math

import torch
from torch import Tensor

from kvbaton.common.model.rope import Rope


def cos_sin_table(rope: Rope | None, head_size: int, positions: int, score_multiplier: float = 1) -> Tensor:
    """[positions, (cos, sin), head_size / 2], in float32 as the models were trained. None rotates nothing."""
    table = torch.zeros(positions, 2, head_size // 2)
    table[:, 0] = 1
    if rope:
        rotated = rope.rotated_channels(head_size)
        frequencies = _frequencies(rope, head_size if rope.type == "proportional" else rotated)[
            : rotated // 2
        ]
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        table[:, :, : len(frequencies)] = torch.stack([angles.cos(), angles.sin()], 1) * rope.attention_factor
    return table.mul_(math.sqrt(score_multiplier))


def channel_order(rope: Rope, head_size: int) -> list[int] | None:
    """With partial RoPE, the order of a head's channels that puts each rotated pair half a head apart."""
    if (rotated := rope.rotated_channels(head_size)) == head_size or rope.type == "proportional":
        return None
    middle = (rotated + head_size) // 2
    return [
        *range(rotated // 2),
        *range(rotated, middle),
        *range(rotated // 2, rotated),
        *range(middle, head_size),
    ]


def _frequencies(rope: Rope, channels: int) -> Tensor:
    frequencies: Tensor = 1 / rope.theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    if rope.type in ("linear", "proportional"):
        return frequencies / rope.factor
    if rope.type == "longrope":
        return frequencies / torch.tensor(rope.frequency_factors)
    if rope.type == "default":
        return frequencies
    # Frequencies with many periods within the original context are kept; low ones are scaled down.
    if rope.type == "yarn":
        kept = _kept_by_yarn(rope, channels)
    else:
        periods = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (periods - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))


def _kept_by_yarn(rope: Rope, channels: int) -> Tensor:
    """Falls from 1 to 0 between the pairs that have beta_fast and beta_slow periods."""
    fast, slow = (
        channels / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * periods), rope.theta)
        for periods in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, channels - 1)
    return 1 - (torch.arange(channels // 2) - fast) / (slow - fast or 1e-3)
