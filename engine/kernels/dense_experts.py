"""A mixture of experts in fixed shapes: every expert is computed, and those that were not chosen weigh 0.

So it takes the time of a dense model with as many parameters.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation
from kvbaton.engine.kernels.interface import Backend, ExpertWeights, Jit, RouterSpec
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.step import ForwardBatch


def weigh_by_expert(activated: Tensor, logits: Tensor, top_k: int, renormalize: bool) -> Tensor:
    """`activated` is [rows, experts * intermediate size]."""
    probabilities = logits.float().softmax(-1)
    experts = torch.arange(logits.shape[1], device=logits.device)
    chosen = (probabilities.topk(top_k).indices[:, :, None] == experts).any(1)
    weights = torch.where(chosen, probabilities, 0)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    weighed = torch.unflatten(activated, 1, (len(experts), -1)) * weights[:, :, None].to(activated.dtype)
    return torch.where(chosen[:, :, None], weighed, 0).flatten(1)  # an unused expert may have overflowed


class DenseExperts:
    def __init__(
        self,
        backend: Backend,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        jit: Jit = lambda function: function,
    ) -> None:
        gates, ups, downs = zip(*(map(widen, expert) for expert in experts), strict=True)
        self._router = backend.matrix(router.weights)
        self._gate_up = backend.gated_matrix(torch.cat(gates), torch.cat(ups), activation)
        self._down = backend.matrix(torch.cat(downs, 1))
        self._norm, self._jit, self._choice = router.norm, jit, (router.top_k, router.renormalize)

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        return self._down.project(self._weighed(x))

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self._down.add_to(residual, self._weighed(x))

    def _weighed(self, x: Tensor) -> Tensor:
        activated, logits = (matrix.project(x, self._norm) for matrix in (self._gate_up, self._router))
        return self._jit(weigh_by_expert)(activated, logits, *self._choice)
