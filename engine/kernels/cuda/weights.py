"""A matrix's weights in GPU memory: floats, or quantized values with a scale for each group of inputs.

Quantized values are packed into 16-bit words. A word has the same column of two or four consecutive groups,
with the first in its lowest bits. So a tile of words unpacks into whole tiles of weights, each with one scale
for a row, and no value has to move between threads. Minifloats' own groups may be too small for a tile, so
several of those can make up one group here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.grouped import GroupedWeights, quantize_rows, to_groups, to_minifloats
from kvbaton.engine.kernels.minifloats import E4M3, E8M0, MinifloatWeights, split_nibbles
from kvbaton.engine.kernels.native.quantize import quantize_groups
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.quantization import GroupFormat

MAX_PADDING = 1.04  # larger groups are faster, and are taken if their padding is within this factor
_TILE_INPUTS = (128, 64, 32, 16)  # the sizes of a group of minifloats; tl.dot needs at least 16
_BYTE_SCALES = {E8M0: "e8m0", E4M3: "e4m3"}
_STACKED = "values", "scales", "zeros", "output_scales"


@dataclass(frozen=True)
class CudaWeights:
    """For a mixture of experts, the tensors of `_STACKED` have a further first axis."""

    dtype: torch.dtype  # in which they are multiplied
    inputs: int
    values: Tensor  # floats as [outputs, inputs]; or int16 [outputs, words]
    scales: Tensor | None = None  # [outputs, groups]; None for floats
    zeros: Tensor | None = None  # the same; only for integers
    bits: int = 16  # a float counts as a whole word
    group_size: int = 0
    order: Tensor | None = None  # these two are as in `GroupedWeights`
    input_scales: Tensor | None = None
    # Only for minifloats
    output_scales: Tensor | None = None  # float32 [outputs]
    scale_inputs: int = 0  # that share a scale
    scale_type: str | None = None  # of scales that are bytes
    skipped: int = 0  # as in `MinifloatWeights`

    @classmethod
    def load(
        cls, device: CudaDevice, parts: Sequence[Weights], quantization: str, sensitive: bool, is_expert: bool
    ) -> Self:
        """`parts` is one matrix, or a gate and an up projection.

        All experts multiply the same activations, so one expert cannot have them reordered or scaled.
        """
        dtype = parts[0].dtype
        if minifloats := to_minifloats(parts, quantization):
            return cls._pack_minifloats(device, minifloats)
        scale_inputs, quantize = not (sensitive or is_expert), partial(quantize_groups, "auto")
        groups = to_groups(parts, quantization, sensitive, quantize, scale_inputs, 16)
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
        words = _to_words(_joined(device, parts, "values", groups * size), format.bits, size)
        scales, zeros = (_joined(device, parts, name, groups) for name in ("scales", "zeros"))
        order, input_scales = (
            t if t is None else device.upload(t) for t in (first.order, first.input_scales)
        )
        return cls(
            dtype, first.inputs, words, scales, zeros, format.bits, format.group_size, order, input_scales
        )

    @classmethod
    def _pack_minifloats(cls, device: CudaDevice, parts: Sequence[MinifloatWeights]) -> Self:
        """Float scales are applied to a tile's sums, so each of those must be for a whole group."""
        first, bits = parts[0], parts[0].bits
        scale_type, used = _BYTE_SCALES.get(first.scale_dtype), first.scales.shape[1] * first.group_size

        def columns(size: int) -> int:
            return used + -used % (size * 16 // bits)

        sizes = [
            size for size in _TILE_INPUTS if scale_type or size <= max(first.group_size, _TILE_INPUTS[-1])
        ]
        size = next((size for size in sizes if columns(size) <= MAX_PADDING * used), sizes[-1])
        values = _joined(device, parts, "values", columns(size) * bits // 8)
        return cls(
            first.dtype,
            first.inputs,
            _to_words(split_nibbles(values) if bits == 4 else values, bits, size),
            _joined(device, parts, "scales", -(-columns(size) // first.group_size)),
            bits=bits,
            group_size=size,
            output_scales=torch.cat([device.upload(part.output_scales.contiguous()) for part in parts]),
            scale_inputs=first.group_size,
            scale_type=scale_type,
            skipped=first.skipped,
        )

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        if len({(each.zeros is None, *each._constants) for each in experts}) > 1:
            raise KvbatonError(
                "The experts of one layer are quantized in different formats, which CUDA cannot serve. "
                "Use another checkpoint of the model, or --device cpu."
            )
        names = [name for name in _STACKED if getattr(experts[0], name) is not None]
        stacked: dict[str, Any] = {name: torch.stack([getattr(e, name) for e in experts]) for name in names}
        return replace(experts[0], **stacked)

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
        """Those from `values` to `SKIPPED`, for the kernels of matmul.py."""
        return self.values, self.scales, self.zeros, self.output_scales, *self._constants

    @property
    def _constants(self) -> tuple[int | str | None, ...]:
        scale_inputs = self.scale_inputs or self.group_size
        return (
            self.height,
            self.words,
            self.bits,
            self.group_size,
            scale_inputs,
            self.scale_type,
            self.skipped,
        )


def _joined(device: CudaDevice, parts: Sequence[object], name: str, width: int) -> Tensor:
    """One tensor of all the parts, on the device and padded to `width`."""
    whole = torch.cat([device.upload(getattr(part, name)) for part in parts])
    return F.pad(whole, (0, width - whole.shape[1]))


def _to_words(values: Tensor, bits: int, group_size: int) -> Tensor:
    """`values` has a byte for each."""
    values = values.unflatten(1, (-1, 16 // bits, group_size))
    if bits == 4:
        values = values[:, :, ::2] | values[:, :, 1::2] << 4
    return values.transpose(2, 3).flatten(1).contiguous().view(torch.int16)


def _int8_in_groups(weights: Tensor) -> GroupedWeights:
    """`int8` has one scale for each output, which every group repeats."""
    (signed, scales), inputs, format = quantize_rows(weights), weights.shape[1], GroupFormat(8, 128, 16)
    scales = scales.expand(-1, -(-inputs // format.group_size))
    zeros = torch.full(scales.shape, 128, dtype=torch.float16)
    return GroupedWeights(format, inputs, signed.view(torch.uint8) + 128, scales, zeros)
