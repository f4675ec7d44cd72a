"""Rounds float weights to groups of integers, with the C library. Back ends on other devices use it too."""

import torch
from torch import Tensor

from kvbaton.engine.kernels.grouped import GroupedWeights
from kvbaton.engine.kernels.native.library import floats, load, pointer
from kvbaton.engine.kernels.weights import SLICE_ROWS
from kvbaton.engine.quantization import GroupFormat


def quantize_groups(
    variant: str, weights: Tensor, format: GroupFormat, input_scales: Tensor | None = None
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
        results = (pointer(each[start]) for each in (values, scales, zeros))
        load(variant).quantize_groups(floats(buffer), len(rows) * groups, size, format.bits, *results)
    return GroupedWeights(format, inputs, values, scales, zeros, input_scales=input_scales)
