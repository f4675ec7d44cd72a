"""Reads a slice of a matrix from a quantized checkpoint. integers.py and minifloats.py have the layouts."""

from dataclasses import dataclass

import torch

from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.common.model.quantized import StoredFormat
from kvbaton.engine.kernels.weights import Weights
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.integers import IntegerMatrix
from kvbaton.engine.models.minifloats import MinifloatMatrix

_FLOATS = ("F16", "BF16", "F32", "F64")


def is_quantized(checkpoint: Checkpoint, module: str) -> bool:
    if (name := f"{module}.weight") in checkpoint:
        return checkpoint.describe(name)[1] not in _FLOATS
    return any(module + ending in checkpoint for ending in (".qweight", ".weight_packed", "_blocks"))


@dataclass(frozen=True)
class QuantizedReader:
    checkpoint: Checkpoint
    format: StoredFormat  # the checkpoint's
    part: MatrixSlice

    def read(self, dtype: torch.dtype, shapes_only: bool) -> Weights:
        format = self.format.of_quantized(self.part.module)
        kind = IntegerMatrix if format.is_integer else MinifloatMatrix
        return kind(self.checkpoint, format, self.part).read(dtype, shapes_only)
