"""A matrix's weights in GPU memory: floats, or quantized values with a scale for each group of inputs.

Quantized values are packed into 16-bit words. A word has the same column of two or four consecutive groups,
with the first in its lowest bits. So a tile of words unpacks into whole tiles of weights, each with one scale
for a row, and no value has to move between threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.grouped import GroupedWeights, quantize_rows, to_groups
from kvbaton.engine.kernels.native.quantize import quantize_groups
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.quantization import GroupFormat


@dataclass(frozen=True)
class CudaWeights:
    """For a mixture of experts, `values`, `scales` and `zeros` have a further first axis."""

    dtype: torch.dtype  # in which they are multiplied
    inputs: int
    values: Tensor  # floats as [outputs, inputs]; or int16 [outputs, words]
    scales: Tensor | None = None  # [outputs, groups]; None for floats
    zeros: Tensor | None = None  # the same; None for floats and FP8
    bits: int = 16  # a float counts as a whole word
    group_size: int = 0
    order: Tensor | None = None  # these two are as in `GroupedWeights`
    input_scales: Tensor | None = None

    @classmethod
    def load(
        cls, device: CudaDevice, parts: Sequence[Weights], quantization: str, sensitive: bool, is_expert: bool
    ) -> Self:
        """`parts` is one matrix, or a gate and an up projection.

        All experts multiply the same activations, so one expert cannot have them reordered or scaled.
        """
        dtype = parts[0].dtype
        keeps_fp8, scale_inputs = quantization == "none", not (sensitive or is_expert)
        groups = to_groups(
            parts, quantization, sensitive, partial(quantize_groups, "auto"), scale_inputs, keeps_fp8, 16
        )
        if groups and (scale_inputs or groups[0].order is None):
            return cls._pack(device, groups, dtype)
        if quantization == "int8":
            return cls._pack(device, [_int8_in_groups(widen(part)) for part in parts], dtype)
        plain = [device.upload(widen(part)) for part in parts]
        return cls(dtype, plain[0].shape[1], torch.cat(plain) if plain[1:] else plain[0].contiguous())

    @classmethod
    def _pack(cls, device: CudaDevice, parts: Sequence[GroupedWeights], dtype: torch.dtype) -> Self:
        first, format = parts[0], parts[0].format
        per_word, size = 16 // format.bits, format.group_size
        groups = first.scales.shape[1] + -first.scales.shape[1] % per_word

        def joined(name: str, width: int) -> Tensor:
            whole = torch.cat([device.upload(getattr(part, name)) for part in parts])
            return F.pad(whole, (0, width - whole.shape[1]))

        values = joined("values", groups * size).unflatten(1, (-1, per_word, size))
        if format.bits == 4:
            values = values[:, :, ::2] | values[:, :, 1::2] << 4
        words = values.transpose(2, 3).flatten(1).contiguous().view(torch.int16)
        scales = joined("scales", groups)
        zeros = None if first.is_fp8 else joined("zeros", groups)
        order, input_scales = (
            t if t is None else device.upload(t) for t in (first.order, first.input_scales)
        )
        return cls(
            dtype, first.inputs, words, scales, zeros, format.bits, format.group_size, order, input_scales
        )

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        def stacked(name: str) -> Any:
            parts = [getattr(expert, name) for expert in experts]
            return None if parts[0] is None else torch.stack(parts)

        return replace(experts[0], values=stacked("values"), scales=stacked("scales"), zeros=stacked("zeros"))

    @property
    def height(self) -> int:
        return self.values.shape[-2]

    @property
    def words(self) -> int:
        return self.values.shape[-1]

    @property
    def is_plain(self) -> bool:
        return self.scales is None

    @property
    def kernel_arguments(self) -> tuple[Any, ...]:
        """Those from `values` to `GROUP_SIZE`, for the kernels of matmul.py."""
        return self.values, self.scales, self.zeros, self.height, self.words, self.bits, self.group_size


def _int8_in_groups(weights: Tensor) -> GroupedWeights:
    """`int8` has one scale for each output, which every group repeats."""
    (signed, scales), inputs, format = quantize_rows(weights), weights.shape[1], GroupFormat(8, 128, 16)
    scales = scales.expand(-1, -(-inputs // format.group_size))
    zeros = torch.full(scales.shape, 128, dtype=torch.float16)
    return GroupedWeights(format, inputs, signed.view(torch.uint8) + 128, scales, zeros)
