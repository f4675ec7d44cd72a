"""Rotary position embeddings, as a table that the attention kernels read."""

import math

import torch
from torch import Tensor

from kvbaton.common.model_config import Rope


def cos_sin_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """[positions, (cos, sin), head_size / 2], in float32 as the models were trained."""
    frequencies = 1 / rope.theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    if rope.type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.type == "llama3":
        # Frequencies with many periods within the original context are kept; low ones are scaled down.
        periods = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((periods - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept)
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1)
