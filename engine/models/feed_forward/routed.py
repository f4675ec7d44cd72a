"""A mixture of experts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvbaton.common.model.feed_forward import Routed
from kvbaton.engine.kernels.interface import Backend, Linear, Projection
from kvbaton.engine.kernels.specs import RmsNorm, RouterSpec
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.feed_forward.dense import load_gate_up
from kvbaton.engine.models.feed_forward.expert_weights import read_experts
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: Routed, norms: Norms, loader: LayerLoader) -> FeedForwardBlock:
    add_block = loader.add_to_residual(load_mixture(spec, norms.before, loader), norms.after)
    return lambda hidden, batch: add_block(hidden, hidden, batch)


def load_mixture(spec: Routed, norm: RmsNorm, loader: LayerLoader) -> Projection:
    """The rank's part of it."""
    into, back = [loader.linear([each]) for each in spec.latent_matrices] or (None, None)
    block = loader.backend.experts(
        _router(spec, norm, loader), read_experts(spec, loader), spec.activation, into
    )
    if spec.shared or back:
        return _Mixture(loader.backend, block, back, _shared_expert(spec, norm, loader))
    return block


@dataclass(frozen=True)
class _SharedExpert:
    backend: Backend
    norm: RmsNorm
    gate_up: Linear
    down: Linear
    logit: Linear | None

    def add_to(self, total: Tensor, x: Tensor, batch: ForwardBatch | None) -> Tensor:
        activated = self.gate_up.project(x, self.norm, batch=batch)
        if self.logit:  # `down` is linear, so weighing its input weighs its output
            activated = self.backend.gate(activated, self.logit.project(x, self.norm, batch=batch))
        return self.down.add_to(total, activated, batch)


@dataclass(frozen=True)
class _Mixture:
    """Adds up all that a rank has of the block, so that the block needs only one all-reduce."""

    backend: Backend
    experts: Projection
    from_latent: Linear | None
    shared: _SharedExpert | None

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        total = self.experts.project(x, batch=batch)
        if self.from_latent:
            total = self.from_latent.project(total, batch=batch)
        return self.shared.add_to(total, x, batch) if self.shared else total

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self.backend.add_scaled(residual, self.project(x, batch=batch), 1, None)


def _shared_expert(spec: Routed, norm: RmsNorm, loader: LayerLoader) -> _SharedExpert | None:
    if not spec.shared:
        return None
    down = loader.linear(spec.shared.matrices(loader.shard.tp)[-1:])
    logit = loader.linear(spec.shared_gate, sensitive=True) if spec.shared_gate else None
    return _SharedExpert(loader.backend, norm, load_gate_up(spec.shared, loader), down, logit)


def _router(spec: Routed, norm: RmsNorm, loader: LayerLoader) -> RouterSpec:
    """Models with sigmoid scores were trained with a router in float32."""
    weights = widen((replace(loader, dtype=torch.float32) if spec.sigmoid else loader).weights(spec.router))
    first_expert = spec.local_experts(loader.shard.tp).start
    router = RouterSpec(norm, weights, spec.top_k, spec.renormalize, spec.scaling, first_expert=first_expert)
    if spec.bias:
        router = replace(router, logit_bias=loader.bias(spec.router))
    if spec.router_scale_names:
        of_inputs, of_experts = map(loader.small, spec.router_scale_names, [(spec.hidden,), (spec.experts,)])
        router = replace(
            router, own_norm=RmsNorm(of_inputs / spec.hidden**0.5, norm.eps), expert_scales=of_experts
        )
    if not spec.sigmoid:
        return router
    bias = loader.small(spec.sigmoid.bias_name, (spec.experts,))
    return replace(router, bias=bias, groups=spec.sigmoid.groups, top_groups=spec.sigmoid.top_groups)
