"""A matrix's weights as the loader gives them to a back end: floats, or a checkpoint's own quantized values.

They are on torch's meta device, which has shapes but no data, if the back end has them packed already.
Many operations on that device first import torch's compiler, which takes seconds. These functions avoid them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

import torch
from torch import Tensor

SLICE_ROWS = 256  # converted to float32 at a time, because a whole embedding table would take gigabytes


@dataclass(frozen=True)
class QuantizedWeights:
    """A weight is (value - zero) * scale, with the scale and the zero point of its output and group."""

    bits: int
    values: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # [outputs, groups], in the checkpoint's own dtype
    zeros: Tensor  # the same
    groups: Tensor  # int64 [inputs]: each input's group. With GPTQ's activation order they are shuffled.
    activation_bits: int
    dtype: torch.dtype  # for a back end that has to widen them
    is_fp8: bool = False  # the values are the bytes of e4m3 floats, and the zero points are 0

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_meta(self) -> bool:
        return self.values.is_meta

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, values=self.values[rows], scales=self.scales[rows], zeros=self.zeros[rows])


Weights = Tensor | QuantizedWeights  # [outputs, inputs]
Rows = TypeVar("Rows", bound=Weights)


def widen(weights: Weights) -> Tensor:
    if isinstance(weights, Tensor):
        return weights
    wide = torch.empty(weights.values.shape, dtype=weights.dtype, device=weights.values.device)
    for start in range(0, 0 if wide.is_meta else len(wide), SLICE_ROWS):
        rows = slice(start, start + SLICE_ROWS)
        scales, zeros = (each[rows].float()[:, weights.groups] for each in (weights.scales, weights.zeros))
        values = weights.values[rows]
        wide[rows] = (values.view(torch.float8_e4m3fn).float() if weights.is_fp8 else values - zeros) * scales
    return wide


def as_alike_quantized(parts: Sequence[Weights]) -> list[QuantizedWeights]:
    """The parts of a fused matrix, if all are quantized with the same groups. Otherwise it is empty."""
    quantized = [part for part in parts if isinstance(part, QuantizedWeights)]
    alike = all(
        p.groups.equal(quantized[0].groups) and p.scales.dtype == quantized[0].scales.dtype for p in quantized
    )
    return quantized if alike and len(quantized) == len(parts) else []


def take_rows(weights: Rows, rows: Tensor) -> Rows:
    return cast(Rows, weights[: len(rows)] if weights.is_meta else weights[rows])


def join_rows(parts: Sequence[Weights]) -> Weights:
    if not (quantized := as_alike_quantized(parts)):
        return _concatenate([widen(part) for part in parts])
    return replace(
        quantized[0],
        values=_concatenate([part.values for part in quantized]),
        scales=torch.cat([part.scales for part in quantized]),
        zeros=torch.cat([part.zeros for part in quantized]),
    )


def _concatenate(parts: list[Tensor]) -> Tensor:
    if parts[0].is_meta:
        return torch.empty(sum(map(len, parts)), parts[0].shape[1], dtype=parts[0].dtype, device="meta")
    return torch.cat(parts)
