"""Tensor parallelism, applied from outside: slices of a matrix that act as the whole of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import Communicator, Matrix, Norm
from kvbaton.engine.step import Ints


@dataclass(frozen=True)
class InputSlice:
    """Each rank multiplies some of the inputs, and the products are summed."""

    own: Matrix
    communicator: Communicator

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self.communicator.add_to(residual, self.own.project(x))


@dataclass(frozen=True)
class VocabularySlice:
    """Each rank holds the rows of some tokens."""

    own: Matrix
    first_token: int
    widths: tuple[int, ...]  # every rank's count
    communicator: Communicator
    upload: Callable[[Tensor], Tensor]

    def lookup(self, tokens: Ints) -> Tensor:
        found = self.own.lookup(tokens - self.first_token)
        return self.communicator.add_to(self.upload(torch.zeros(found.shape)), found)

    def project(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self.communicator.gather(self.own.project(x, norm), self.widths)
