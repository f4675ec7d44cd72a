"""LoRA in fixed shapes: every adapter is computed for every row, and all but the row's own are masked.

So its time grows with the sum of all the adapters' ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation
from kvbaton.engine.kernels.interface import Jit, Matrix
from kvbaton.engine.kernels.specs import LoraWeights, RmsNorm
from kvbaton.engine.kernels.torch_ops import activate_and_multiply
from kvbaton.engine.step import ForwardBatch


def stack_adapters(adapters: Sequence[LoraWeights | None]) -> tuple[Tensor, Tensor, Tensor]:
    """All their A matrices as one, all their B matrices as one, and the adapter that each rank is of."""
    present = {id: each for id, each in enumerate(adapters, 1) if each}
    owners = torch.tensor([id for id, each in present.items() for _ in each.a], dtype=torch.int32)
    return torch.cat([a for a, _ in present.values()]), torch.cat([b for _, b in present.values()], 1), owners


@dataclass(frozen=True)
class DenseAdapters:
    base: Matrix  # without its activation
    activation: Activation | None
    a: Matrix
    b: Matrix
    owners: Tensor
    row_adapters: Callable[[ForwardBatch], Tensor]
    jit: Jit = lambda function: function

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        change = self.b.project(self._shrink(x, norm, batch))
        return self.jit(_add_and_activate)(self.base.project(x, norm), change, self.activation)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        shrunk = self._shrink(x, None, batch)
        return self.b.add_to(self.base.add_to(residual, x), shrunk)

    def _shrink(self, x: Tensor, norm: RmsNorm | None, batch: ForwardBatch | None) -> Tensor:
        assert batch
        return self.jit(_keep_own_ranks)(self.a.project(x, norm), self.row_adapters(batch), self.owners)


def _keep_own_ranks(shrunk: Tensor, row_adapters: Tensor, owners: Tensor) -> Tensor:
    return torch.where(row_adapters[:, None] == owners, shrunk, 0)


def _add_and_activate(out: Tensor, change: Tensor, activation: Activation | None) -> Tensor:
    return activate_and_multiply(out + change, activation) if activation else out + change
