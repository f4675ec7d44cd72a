"""Quantized weights before they are packed, made from a checkpoint's floats or from its own values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.minifloats import MinifloatWeights, as_alike_minifloats
from kvbaton.engine.kernels.weights import SLICE_ROWS, QuantizedWeights, Weights, as_alike_quantized, widen
from kvbaton.engine.quantization import GroupFormat, group_format, keeps_minifloats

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


def to_minifloats(parts: Sequence[Weights], quantization: str) -> list[MinifloatWeights]:
    """The parts of a fused matrix, if they are to stay a checkpoint's 4-bit or 8-bit floats."""
    stored = as_alike_minifloats(parts)
    return stored if stored and keeps_minifloats(stored[0].bits, quantization) else []


def to_groups(
    parts: Sequence[Weights],
    quantization: str,
    sensitive: bool,
    quantize: Callable[[Tensor, GroupFormat, Tensor | None], GroupedWeights],
    scale_inputs: bool,
    word_bits: int = 0,
) -> list[GroupedWeights]:
    """The parts of a fused matrix. It is empty if they are to be floats, or `int8`, which has no groups.

    --quantization rounds only floats. To a checkpoint's integers it can give 8-bit activations.
    `word_bits` is for a back end that packs a value of each of several groups into one word.
    """
    format, stored = group_format(quantization, sensitive), as_alike_quantized(parts)
    if stored:
        activation_bits = min(stored[0].activation_bits, format.activation_bits if format else 16)
        return [regroup(part, activation_bits, max(word_bits // part.bits, 1)) for part in stored]
    if format is None:
        return []
    plain = list(map(widen, parts))
    scales = find_input_scales(plain[-1]) if scale_inputs else None
    return [quantize(part, format, scales) for part in plain]


def regroup(weights: QuantizedWeights, activation_bits: int, multiple: int = 1) -> GroupedWeights:
    """Sorts the columns by group, and splits or pads each group to a size that the kernels have.

    No weight changes. Of the sizes, it takes the one that needs the least memory, if the number of groups
    is then rounded up to a `multiple`.
    """
    groups, inputs = weights.groups.numpy(), len(weights.groups)
    counts, param_bytes = np.bincount(groups), 2 * weights.scales.itemsize

    def memory(size: int) -> float:
        num_groups = int((-(-counts // size)).sum())
        return (num_groups + -num_groups % multiple) * (size * weights.bits / 8 + param_bytes)

    size = min(GROUP_SIZES, key=memory)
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


def quantize_rows(weights: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and the float32 scale of each output as [outputs, 1]."""
    scales = weights.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
    quantized = torch.empty(weights.shape, dtype=torch.int8)
    for into, part, scale in zip(
        *(each.split(SLICE_ROWS) for each in (quantized, weights, scales)), strict=True
    ):
        into.copy_((part / scale).round_())
    return quantized, scales
