"""A matrix's weights as the loader gives them to a back end: floats, or a checkpoint's own quantized values.

They are on torch's meta device, which has shapes but no data, if the back end has them packed already.
Many operations on that device first import torch's compiler, which takes seconds. These functions avoid them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar, cast

import torch
from torch import Tensor

from kvbaton.engine.kernels.minifloats import MinifloatWeights, as_alike_minifloats

SLICE_ROWS = 256  # converted to float32 at a time, because a whole embedding table would take gigabytes


@dataclass(frozen=True)
class QuantizedWeights:
    """Integers. A weight is (value - zero) * scale, with the scale and zero of its output and group."""

    bits: int
    values: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # [outputs, groups], in the checkpoint's own dtype
    zeros: Tensor  # the same
    groups: Tensor  # int64 [inputs]: each input's group. With GPTQ's activation order they are shuffled.
    activation_bits: int
    dtype: torch.dtype  # for a back end that has to widen them

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_meta(self) -> bool:
        return self.values.is_meta

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, values=self.values[rows], scales=self.scales[rows], zeros=self.zeros[rows])

    @property
    def inputs(self) -> int:
        return len(self.groups)

    def floats(self) -> Tensor:
        scales, zeros = (each.float()[:, self.groups] for each in (self.scales, self.zeros))
        return (self.values - zeros) * scales


Weights = Tensor | QuantizedWeights | MinifloatWeights  # [outputs, inputs]
Rows = TypeVar("Rows", bound=Weights)


def widen(weights: Weights) -> Tensor:
    if isinstance(weights, Tensor):
        return weights
    wide = torch.empty(len(weights), weights.inputs, dtype=weights.dtype, device=weights.values.device)
    for start in range(0, 0 if wide.is_meta else len(wide), SLICE_ROWS):
        rows = slice(start, start + SLICE_ROWS)
        wide[rows] = weights[rows].floats()
    return wide


def as_alike_quantized(parts: Sequence[Weights]) -> list[QuantizedWeights]:
    """The parts of a fused matrix at the most bits of any, if all are integers with the same groups.

    Otherwise it is empty.
    """
    own = [part for part in parts if isinstance(part, QuantizedWeights)]
    alike = all(p.groups.equal(own[0].groups) and p.scales.dtype == own[0].scales.dtype for p in own)
    if not alike or len(own) < len(parts):
        return []
    bits, activation_bits = max(part.bits for part in own), max(part.activation_bits for part in own)
    return [replace(part, bits=bits, activation_bits=activation_bits) for part in own]


def take_rows(weights: Rows, rows: Tensor) -> Rows:
    """A row may be taken more than once."""
    if not weights.is_meta:
        return cast(Rows, weights[rows])
    enough = join_rows([weights] * -(-len(rows) // len(weights))) if len(rows) > len(weights) else weights
    return cast(Rows, enough[: len(rows)])


def join_rows(parts: Sequence[Weights]) -> Weights:
    if minifloats := as_alike_minifloats(parts):
        return replace(
            minifloats[0],
            values=_concatenate([part.values for part in minifloats]),
            scales=torch.cat([part.scales for part in minifloats]),
            output_scales=torch.cat([part.output_scales for part in minifloats]),
        )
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
