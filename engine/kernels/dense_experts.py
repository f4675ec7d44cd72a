"""A mixture of experts in fixed shapes: every expert is computed, and those that were not chosen weigh 0.

So it takes the time of a dense model with as many parameters.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation
from kvbaton.engine.kernels.interface import Backend, ExpertWeights, Jit, Linear, RouterSpec
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.step import ForwardBatch


def weigh_by_expert(
    activated: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    renormalize: bool,
    scaling: float,
    groups: int,
    top_groups: int,
    first_expert: int,
    local_experts: int,
) -> Tensor:
    """`activated` is [rows, local experts * intermediate size]. `RouterSpec` describes the others."""
    scores = logits.float().softmax(-1) if bias is None else logits.float().sigmoid()
    merits = scores if bias is None else scores + bias
    if top_groups < groups:
        by_group = torch.unflatten(merits, 1, (groups, -1))
        allowed = _are_largest(by_group.topk(2).values.sum(-1), top_groups)
        merits = torch.where(allowed[:, :, None], by_group, -torch.inf).flatten(1)
    chosen = _are_largest(merits, top_k)
    weights = torch.where(chosen, scores, 0)
    weights = scaling * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalize else weights)
    weights, chosen = (x[:, first_expert : first_expert + local_experts, None] for x in (weights, chosen))
    weighed = torch.unflatten(activated, 1, (local_experts, -1)) * weights.to(activated.dtype)
    return torch.where(chosen, weighed, 0).flatten(1)  # an unused expert may have overflowed


def _are_largest(x: Tensor, count: int) -> Tensor:
    return (x.topk(count).indices[:, :, None] == torch.arange(x.shape[1], device=x.device)).any(1)


class DenseExperts:
    def __init__(
        self,
        backend: Backend,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None,
        jit: Jit = lambda function: function,
    ) -> None:
        *gate_up, downs = zip(*(map(widen, [*each.gate_up, each.down]) for each in experts), strict=True)
        self._router = backend.matrix(router.weights)
        self._gate_up = backend.activated_matrix([torch.cat(each) for each in gate_up], activation)
        self._down = backend.matrix(torch.cat(downs, 1))
        self._norm, self._latent, self._jit = router.norm, latent, jit
        bias = None if router.bias is None else backend.upload(router.bias)
        self._choice = bias, *router.constants, len(downs)

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        return self._down.project(self._weighed(x, batch))

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self._down.add_to(residual, self._weighed(x, batch))

    def _weighed(self, x: Tensor, batch: ForwardBatch | None) -> Tensor:
        if self._latent:
            activated = self._gate_up.project(self._latent.project(x, self._norm, batch=batch))
        else:
            activated = self._gate_up.project(x, self._norm)
        return self._jit(weigh_by_expert)(activated, self._router.project(x, self._norm), *self._choice)
