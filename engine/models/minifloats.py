"""Reads a slice of a matrix of 4-bit or 8-bit floats, under each library's names.

Layout  Values                    A block's scale   The matrix's scale
fp8     e4m3 or e5m2              any float         none
mxfp8   e4m3                      a power of two    none
mxfp4   e2m1, two to a byte       a power of two    none
nvfp4   the same                  e4m3              a factor in ModelOpt, a divisor in compressed-tensors

The values are [outputs, bytes], with the first of a byte in its low bits. gpt-oss has an axis for the blocks.
"""

import torch
from torch import Tensor

from kvbaton.engine.kernels.minifloats import E4M3, E8M0, MinifloatWeights
from kvbaton.engine.kernels.weights import SLICE_ROWS, Weights
from kvbaton.engine.models.stored_matrix import FLOATS, StoredMatrix
from kvbaton.engine.quantization import MINIFLOAT_GROUP_SIZES

_POWERS = torch.uint8, E8M0
_SCALE_DTYPES = {"fp8": (*FLOATS, *_POWERS), "mxfp8": _POWERS, "mxfp4": _POWERS, "nvfp4": (E4M3,)}
_ONE = 127  # in E8M0


class MinifloatMatrix(StoredMatrix):
    def read(self, dtype: torch.dtype, shapes_only: bool) -> Weights:
        """No back end has a kernel for e5m2 or for blocks of odd widths, so those are widened."""
        format, columns, scales = self.format, self.part.columns, self._scales()
        output_scales, block = self._matrix_scale().expand(len(scales)), format.block_inputs
        if self._blocks[1] == 1 and format.bits == 8:
            output_scales, block = scales[:, 0].float(), None
            scales = torch.full((len(scales), 1), _ONE, dtype=torch.uint8).view(E8M0)
        sizes = [size for size in MINIFLOAT_GROUP_SIZES if (block or size) % size == 0]
        if not sizes or (format.bits == 8 and self.checkpoint.describe(self._values_name)[1] == "F8_E5M2"):
            return self._widened(scales.float() * output_scales[:, None], dtype, shapes_only)

        def starts(size: int) -> range:
            """The first column of each group. No group may lie in two blocks."""
            return range(columns.start - (columns.start % size if block else 0), columns.stop, size)

        size = min(sizes, key=lambda size: len(starts(size)) * (size * format.bits / 8 + scales.itemsize))
        first, scale_dtype = starts(size).start, scales.dtype
        scales = scales if scale_dtype == torch.float32 else scales.view(torch.uint8)
        if size == block:
            scales = scales[:, first // size :][:, : len(starts(size))]
        else:
            scales = scales[:, torch.tensor(starts(size)) // (block or columns.stop)]
        values = self._values(range(first, columns.stop), shapes_only)
        skipped = columns.start - first
        return MinifloatWeights(
            format.bits, values, scales, scale_dtype, output_scales, size, skipped, len(columns), dtype
        )

    @property
    def _values_name(self) -> str:
        return self._full_name(self._first_stored("weight", "weight_packed", "_blocks"))

    def _values(self, columns: range, shapes_only: bool) -> Tensor:
        """uint8 [rows, bytes]."""
        (outputs, inputs), rows, bits = self.part.shape, self.part.rows, self.format.bits
        wanted = range(columns.start * bits // 8, -(-columns.stop * bits // 8))
        if shapes_only:
            return torch.empty(len(rows), len(wanted), dtype=torch.uint8, device="meta")
        if self._has("_blocks"):
            blocks = self._stored("_blocks", (*self._blocks, 16), rows, dtypes=(torch.uint8,))
            return blocks.flatten(1)[:, wanted.start : wanted.stop]
        name, dtype = self._first_stored("weight", "weight_packed"), E4M3 if bits == 8 else torch.uint8
        shape = outputs, -(-inputs * bits // 8)
        return self._stored(name, shape, rows, wanted, dtypes=(dtype,)).view(torch.uint8)

    def _scales(self) -> Tensor:
        """[rows, blocks], in E8M0, E4M3 or float32. Under any of these names they are factors."""
        name = self._first_stored("weight_scale", "weight_scale_inv", "_scales")
        scales = self._for_each_row(name, _SCALE_DTYPES[self.format.layout])
        return (
            scales.view(E8M0)
            if scales.dtype in _POWERS
            else scales
            if scales.dtype == E4M3
            else scales.float()
        )

    def _matrix_scale(self) -> Tensor:
        if self.format.layout != "nvfp4":
            return torch.ones(())
        name = self._first_stored("weight_global_scale", "weight_scale_2")
        shape = (1,) * len(self.checkpoint.describe(self._full_name(name))[0])
        scale = self._stored(name, shape, dtypes=FLOATS).float().view(())
        return scale if name == "weight_scale_2" else 1 / scale

    def _widened(self, scales: Tensor, dtype: torch.dtype, shapes_only: bool) -> Tensor:
        _, shape, rows, columns = self.part
        wide = torch.empty(len(rows), len(columns), dtype=dtype, device="meta" if shapes_only else "cpu")
        if shapes_only:
            return wide
        values = self._stored("weight", shape, rows, columns, dtypes=(E4M3, torch.float8_e5m2))
        blocks = torch.arange(columns.start, columns.stop) // (self.format.block_inputs or shape[1])
        for into, part, scale in zip(
            *(each.split(SLICE_ROWS) for each in (wide, values, scales)), strict=True
        ):
            into.copy_(part.float() * scale[:, blocks])
        return wide
