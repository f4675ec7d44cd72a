"""A mixture of experts in fixed shapes: every expert is computed, and those that were not chosen weigh 0.

So it takes the time of a dense model with as many parameters.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation
from kvbaton.engine.kernels.interface import Backend, Jit, Linear
from kvbaton.engine.kernels.specs import ExpertWeights, RouterSpec
from kvbaton.engine.kernels.torch_ops import activate_and_multiply
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.step import ForwardBatch


def weigh_by_expert(
    gate_up: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    expert_scales: Tensor | None,
    activation: Activation,
    appends_weights: bool,
    top_k: int,
    renormalize: bool,
    scaling: float,
    groups: int,
    top_groups: int,
    first_expert: int,
    local_experts: int,
) -> Tensor:
    """Returns [rows, local experts * intermediate size]. `RouterSpec` describes most of the arguments.

    With `appends_weights`, each expert's weight follows. It multiplies that expert's last bias.
    """
    activated = activate_and_multiply(gate_up, activation)
    scores = logits.float().softmax(-1) if bias is None else logits.float().sigmoid()
    merits = scores if bias is None else scores + bias
    if top_groups < groups:
        by_group = torch.unflatten(merits, 1, (groups, -1))
        allowed = _are_largest(by_group.topk(2).values.sum(-1), top_groups)
        merits = torch.where(allowed[:, :, None], by_group, -torch.inf).flatten(1)
    chosen = _are_largest(merits, top_k)
    weights = torch.where(chosen, scores, 0)
    weights = scaling * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalize else weights)
    weights = weights if expert_scales is None else weights * expert_scales
    weights, chosen = (x[:, first_expert : first_expert + local_experts, None] for x in (weights, chosen))
    weighed = torch.unflatten(activated, 1, (local_experts, -1)) * weights.to(activated.dtype)
    weighed = torch.where(chosen, weighed, 0).flatten(1)  # an unused expert may have overflowed
    return torch.cat([weighed, weights[:, :, 0]], 1) if appends_weights else weighed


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
        own = list(experts)
        *gate_up, downs = zip(*(map(widen, [*each.gate_up, each.down]) for each in own), strict=True)
        biases = [each.gate_up_bias.view(len(gate_up), -1) for each in own if each.gate_up_bias is not None]
        last_biases = [
            each.down_bias[:, None].to(downs[0].dtype) for each in own if each.down_bias is not None
        ]
        self._router = backend.matrix(router.weights, router.logit_bias)
        stacked = torch.cat([weights for part in gate_up for weights in part])
        self._gate_up = backend.matrix(stacked, torch.cat(biases, 1).flatten() if biases else None)
        self._down = backend.matrix(torch.cat([*downs, *last_biases], 1))
        self._norm, self._router_norm = router.norm, router.own_norm or router.norm
        self._latent, self._jit = latent, jit
        tensors = (x if x is None else backend.upload(x) for x in (router.bias, router.expert_scales))
        self._choice = *tensors, activation, bool(last_biases), *router.constants, len(own)

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        return self._down.project(self._weighed(x, batch))

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self._down.add_to(residual, self._weighed(x, batch))

    def _weighed(self, x: Tensor, batch: ForwardBatch | None) -> Tensor:
        if self._latent:
            gate_up = self._gate_up.project(self._latent.project(x, self._norm, batch=batch))
        else:
            gate_up = self._gate_up.project(x, self._norm)
        return self._jit(weigh_by_expert)(gate_up, self._router.project(x, self._router_norm), *self._choice)
