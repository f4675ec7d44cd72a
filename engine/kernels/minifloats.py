"""Weights that are 4-bit or 8-bit floats, as in MXFP4, NVFP4 and FP8 checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_E2M1_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1_AS_E4M3 = torch.cat([_E2M1_SIZES, -_E2M1_SIZES]).to(E4M3).view(torch.uint8)


@dataclass(frozen=True)
class MinifloatWeights:
    """A weight is its value, times the scale of its output and group, times the scale of its output.

    A slice may start within a group. It then has the whole of that group, so that no value has to move.
    """

    bits: int  # 4 for e2m1, or 8 for e4m3
    values: (
        Tensor  # uint8 [outputs, bytes], with the first value in the low bits; the last group may be short
    )
    scales: Tensor  # [outputs, groups]: float32, or else their bytes
    scale_dtype: torch.dtype  # E8M0, E4M3 or float32
    output_scales: Tensor  # float32 [outputs]
    group_size: int
    skipped: int  # values at the start of each row, which are for no input
    inputs: int
    dtype: torch.dtype  # in which they are multiplied

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_meta(self) -> bool:
        return self.values.is_meta

    def __getitem__(self, rows: Tensor | slice) -> Self:
        # Indexing with a tensor copies one byte at a time.
        values = self.values[rows] if isinstance(rows, slice) else self.values.index_select(0, rows)
        return replace(self, values=values, scales=self.scales[rows], output_scales=self.output_scales[rows])

    def floats(self) -> Tensor:
        """float32 [outputs, inputs]."""
        columns = slice(self.skipped, self.skipped + self.inputs)
        scales = self._float_scales(1)[:, columns] * self.output_scales[:, None]
        return self._as_e4m3()[:, columns].view(E4M3).float() * scales

    def promoted(self, bits: int, group_size: int) -> Self:
        """The same weights with float32 scales. The bits may only grow, and the groups only shrink."""
        values = self.values if bits == self.bits else self._as_e4m3()
        scales = self._float_scales(group_size)[:, : -(-(self.skipped + self.inputs) // group_size)]
        return replace(
            self, bits=bits, values=values, scales=scales, scale_dtype=torch.float32, group_size=group_size
        )

    def _float_scales(self, group_size: int) -> Tensor:
        return self.scales.view(self.scale_dtype).float().repeat_interleave(self.group_size // group_size, 1)

    def _as_e4m3(self) -> Tensor:
        if self.bits == 8:
            return self.values
        if self.is_meta:
            return torch.empty(len(self), 2 * self.values.shape[1], dtype=torch.uint8, device="meta")
        return _E2M1_AS_E4M3[split_nibbles(self.values).int()]


def split_nibbles(values: Tensor) -> Tensor:
    """Gives each 4-bit value a byte of its own."""
    pairs = values.short()
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def as_alike_minifloats(parts: Sequence[object]) -> list[MinifloatWeights]:
    """The parts of a fused matrix in one format, with no weight changed; or none, if it cannot be."""
    own = [part for part in parts if isinstance(part, MinifloatWeights)]
    if len(own) < len(parts) or len({part.skipped for part in own}) > 1:
        return []
    if len({(part.bits, part.group_size, part.scale_dtype) for part in own}) == 1:
        return own
    bits, group_size = max(part.bits for part in own), min(part.group_size for part in own)
    return [part.promoted(bits, group_size) for part in own]
