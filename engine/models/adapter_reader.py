"""Reads a rank's slices of a LoRA adapter."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.adapters import Adapter
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.engine.kernels.specs import LoraWeights
from kvbaton.engine.models.checkpoint import Checkpoint


class AdapterReader:
    def __init__(self, adapter: Adapter) -> None:
        self._name, self._modules = adapter.name, adapter.modules
        self._checkpoint = Checkpoint([adapter.weights])

    def read(
        self, parts: Sequence[MatrixSlice], join: Callable[[list[Tensor]], Tensor], dtype: torch.dtype
    ) -> LoraWeights | None:
        """Its weights for the matrix that `join` makes of these parts' rows. None if it changes none of them.

        The parts' A matrices are stacked, and each part's rows of B are zero for the others' ranks.
        """
        a_of = {part.module: self._a(part) for part in parts if part.module in self._modules}
        if not a_of:
            return None

        def b_of(part: MatrixSlice) -> Tensor:
            zeros = {module: torch.zeros(len(part.rows), len(a)) for module, a in a_of.items()}
            return torch.cat([self._b(part) if m == part.module else z for m, z in zeros.items()], 1)

        a, b = torch.cat(list(a_of.values())).to(dtype), join(list(map(b_of, parts))).to(dtype)
        if not (a.isfinite().all() and b.isfinite().all()):  # with fixed shapes, that would spoil every row
            raise KvbatonError(
                f"--lora {self._name}: its weights for {next(iter(a_of))} are not finite in {dtype}."
            )
        return LoraWeights(a, b)

    def _a(self, part: MatrixSlice) -> Tensor:
        name, rank, _ = self._modules[part.module]
        shape = rank, part.shape[1]
        return self._checkpoint.read(f"{name}.lora_A.weight", shape, torch.float32, range(rank), part.columns)

    def _b(self, part: MatrixSlice) -> Tensor:
        name, rank, scaling = self._modules[part.module]
        shape = part.shape[0], rank
        return self._checkpoint.read(f"{name}.lora_B.weight", shape, torch.float32, part.rows) * scaling
