"""Rounds float weights to groups of integers, with the C library. Back ends on other devices use it too."""

import torch
from torch import Tensor

from kvbaton.engine.kernels.grouped import GroupedWeights
from kvbaton.engine.kernels.native.library import c_dtype, floats, load, new, pointer
from kvbaton.engine.quantization import GroupFormat


def quantize_groups(
    variant: str, weights: Tensor, format: GroupFormat, input_scales: Tensor | None = None
) -> GroupedWeights:
    (outputs, inputs), size = weights.shape, format.group_size
    groups = -(-inputs // size)
    values = weights.new_empty(outputs, groups * size, dtype=torch.uint8)
    scales, zeros = weights.new_empty(2, outputs, groups, dtype=torch.float16)
    if not weights.is_meta:
        library, weights = load(variant), weights.contiguous()
        a = new("quantize_arguments", outputs=outputs, inputs=inputs, bits=format.bits, group_size=size)
        a.weights, a.values, a.scales, a.zeros = map(pointer, (weights, values, scales, zeros))
        a.type, a.input_scales = c_dtype(library, weights.dtype), floats(input_scales)
        library.quantize_groups(a)
    return GroupedWeights(format, inputs, values, scales, zeros, input_scales=input_scales)
