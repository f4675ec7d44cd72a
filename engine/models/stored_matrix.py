"""Reads the tensors of one quantized matrix, and checks them against its format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.common.model.quantized import StoredFormat
from kvbaton.engine.models.checkpoint import Checkpoint, fix_for

FLOATS = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class StoredMatrix:
    checkpoint: Checkpoint
    format: StoredFormat
    part: MatrixSlice

    @property
    def _blocks(self) -> tuple[int, int]:
        """How many scales the whole matrix has along its outputs and its inputs."""
        (outputs, inputs), format = self.part.shape, self.format
        return -(-outputs // (format.block_outputs or outputs)), -(-inputs // (format.block_inputs or inputs))

    def _for_each_row(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """Reads a tensor that has an element for each block. It may have more or fewer axes of size 1."""
        (outputs, _), rows, blocks = self.part.shape, self.part.rows, self._blocks
        shape, _ = self.checkpoint.describe(self._full_name(name))
        fits = [size for size in shape if size != 1] == [size for size in blocks if size != 1]
        stored = self._stored(name, shape if fits else blocks, dtypes=dtypes).view(blocks)
        if self.format.block_outputs == 1:
            return stored[rows.start : rows.stop]
        block_of_row = torch.arange(rows.start, rows.stop) // (self.format.block_outputs or outputs)
        return stored.view(torch.uint8)[block_of_row].view(stored.dtype)  # torch cannot index every dtype

    def _full_name(self, name: str) -> str:
        """A name that starts with an underscore belongs to a parameter, which has no tensors inside it."""
        return self.part.module + (name if name.startswith("_") else f".{name}")

    def _has(self, name: str) -> bool:
        return self._full_name(name) in self.checkpoint

    def _first_stored(self, *names: str) -> str:
        """Of the libraries' names for one tensor. If none is stored, errors should give the first."""
        return next(filter(self._has, names), names[0])

    def _stored(
        self, name: str, shape: tuple[int, ...], *part: range, dtypes: tuple[torch.dtype, ...]
    ) -> Tensor:
        name = self._full_name(name)
        if (tensor := self.checkpoint.read_as_stored(name, shape, *part)).dtype not in dtypes:
            raise KvbatonError(
                f"{name} is {tensor.dtype}, but config.json implies {dtypes[0]}. {fix_for(name)}"
            )
        return tensor
