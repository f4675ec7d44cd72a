"""Tensor parallelism: wrappers that make one rank's shard of a matrix behave like the full matrix."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvbaton.engine.kernels.interface import Communicator, Matrix, Projection
from kvbaton.engine.kernels.specs import RmsNorm
from kvbaton.engine.step import ForwardBatch, Ints


@dataclass(frozen=True)
class RowParallelMatrix:
    """Each rank multiplies its share of the input channels, and an all-reduce sums the products."""

    local: Projection
    communicator: Communicator
    scale: Callable[[Tensor, float], Tensor]  # the back end's

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        part = self.local.project(x, batch=batch)
        zeros = self.scale(part, 0)  # made by a kernel, so that a replayed step makes them again
        return self.communicator.add_to(zeros, part)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self.communicator.add_to(residual, self.local.project(x, batch=batch))


@dataclass(frozen=True)
class VocabParallelMatrix:
    """An embedding table or LM head of which each rank holds a range of token ids."""

    local: Matrix
    first_token: int
    widths: tuple[int, ...]  # the number of token ids that each rank holds
    communicator: Communicator
    zeros_like: Callable[[Tensor], Tensor]  # the back end's

    def lookup(self, tokens: Ints) -> Tensor:
        embeddings = self.local.lookup(tokens - self.first_token)
        return self.communicator.add_to(self.zeros_like(embeddings), embeddings)

    def project(self, x: Tensor, norm: RmsNorm | None = None) -> Tensor:
        return self.communicator.gather(self.local.project(x, norm), self.widths)
