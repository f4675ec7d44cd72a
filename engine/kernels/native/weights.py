"""Quantized weights before they are packed, made from a checkpoint's floats or from its integers."""

import ctypes
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.weights import SLICE_ROWS, IntegerWeights
from kvbaton.engine.quantization import GroupFormat

SAMPLE_ROWS = 128
MAX_INPUT_SCALE = 8
GROUP_SIZES = (128, 64, 32)  # that the kernels have


@dataclass(frozen=True)
class GroupedWeights:
    """A weight is (value - zero) * scale. Each group is the same number of consecutive columns."""

    format: GroupFormat
    inputs: int
    values: Tensor  # uint8 [outputs, columns]; the last group may be short, or be filled with padding
    scales: Tensor  # [outputs, groups], in float16, bfloat16 or float32
    zeros: Tensor  # the same
    order: Tensor | None = None  # int32 [columns]: the input that each column is for, or -1 for padding
    input_scales: Tensor | None = None  # float32 [inputs]: a further factor for all the weights of an input


def regroup(weights: IntegerWeights, activation_bits: int) -> GroupedWeights:
    """Sorts the columns by group, and splits or pads each group to a size that the kernels have.

    No weight changes. Of the sizes, it takes the one that needs the least memory.
    """
    groups, inputs = weights.groups.numpy(), len(weights.groups)
    counts, param_bytes = np.bincount(groups), 2 * weights.scales.itemsize
    size = min(GROUP_SIZES, key=lambda s: (-(-counts // s)).sum() * (s * weights.bits / 8 + param_bytes))
    pieces = -(-counts // size)  # into which each group is split
    padding = pieces * size - counts
    by_group, order = np.argsort(groups, kind="stable"), np.full(pieces.sum() * size, -1, np.int32)
    order[np.arange(inputs) + (np.cumsum(padding) - padding)[groups[by_group]]] = by_group
    is_in_order, values = np.array_equal(order[:inputs], np.arange(inputs)), weights.values
    if not (is_in_order or values.is_meta):
        values = torch.from_numpy(values.numpy().take(order, 1))
    group_of_piece = torch.from_numpy(np.repeat(np.arange(len(counts)), pieces))
    return GroupedWeights(
        GroupFormat(weights.bits, size, activation_bits),
        inputs,
        values,
        weights.scales[:, group_of_piece],
        weights.zeros[:, group_of_piece],
        None if is_in_order else torch.from_numpy(order),
    )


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
