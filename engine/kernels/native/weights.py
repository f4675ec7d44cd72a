"""Quantized weights, before they are packed, and how a checkpoint's weights are rounded to them."""

import ctypes
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.quantization import GroupFormat

SLICE_ROWS = 256  # converted to float32 at a time, because a whole embedding table would take gigabytes
SAMPLE_ROWS = 128
MAX_INPUT_SCALE = 8


@dataclass(frozen=True)
class GroupedWeights:
    """A weight is (value - zero) * scale, with the scale and the zero point of its group.

    That covers AWQ's and GPTQ's formats. The group size may be 32, 64 or any multiple of 128.
    """

    format: GroupFormat
    inputs: int
    values: Tensor  # uint8 [outputs, groups * group size]; those past `inputs` are padding
    scales: Tensor  # float16 [outputs, groups]
    zeros: Tensor  # the same
    order: Tensor | None = None  # int32 [inputs]: the input that each column of `values` is for
    input_scales: Tensor | None = None  # float32 [inputs]: a further factor for all the weights of an input


def find_input_scales(weights: Tensor) -> Tensor:
    """The factors by which to divide each input's weights before they are rounded.

    An input whose activations are huge tends to have tiny weights, which plain rounding would ruin. That
    shows most in the V and up projections, which are the last rows of their fused matrices. The factor is
    the RMS of those weights to the power of 3/4, which did best on SmolLM2. It is computed with square
    roots, which are exactly rounded, so that every host gets the same bits.
    """
    if weights.is_meta:
        return torch.empty(weights.shape[1], device="meta")
    squares = np.square(weights[-SAMPLE_ROWS:].double().numpy()).mean(0) + 1e-30
    root = np.sqrt(np.sqrt(np.sqrt(squares / np.median(squares))))
    return torch.from_numpy(root * root * root).float().clamp(1 / MAX_INPUT_SCALE, MAX_INPUT_SCALE)


def quantize_groups(
    library: ctypes.CDLL, weights: Tensor, format: GroupFormat, input_scales: Tensor | None = None
) -> GroupedWeights:
    (outputs, inputs), size = weights.shape, format.group_size
    groups = -(-inputs // size)
    values = weights.new_empty(outputs, groups * size, dtype=torch.uint8)
    scales, zeros = weights.new_empty(2, outputs, groups, dtype=torch.float16)
    buffer = torch.zeros(SLICE_ROWS, groups * size)
    for start in range(0, 0 if weights.is_meta else outputs, SLICE_ROWS):
        rows = weights[start : start + SLICE_ROWS]
        part = buffer[: len(rows), :inputs].copy_(rows)
        if input_scales is not None:
            part /= input_scales
        results = (each[start].data_ptr() for each in (values, scales, zeros))
        library.quantize_groups(buffer.data_ptr(), len(rows) * groups, size, format.bits, *results)
    return GroupedWeights(format, inputs, values, scales, zeros, input_scales=input_scales)


def quantize_rows(weights: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and the float32 scale of each output as [outputs, 1]."""
    scales = weights.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
    quantized = torch.empty(weights.shape, dtype=torch.int8)
    for into, part, scale in zip(
        *(each.split(SLICE_ROWS) for each in (quantized, weights, scales)), strict=True
    ):
        into.copy_((part / scale).round_())
    return quantized, scales
