"""A mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.feed_forward import Routed
from kvbaton.engine.kernels.interface import Backend, ExpertWeights, Linear, Projection, RmsNorm, RouterSpec
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.models.checkpoint import StackEntry
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.feed_forward.dense import load_gate_up
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch

_STACKED_NAMES = ("mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj")


def load(spec: Routed, norms: Norms, loader: LayerLoader) -> FeedForwardBlock:
    weights = _expert_weights(spec, loader, _is_stacked_by_transformers(spec, loader))
    _leave_out_other_experts(spec, loader)
    into, back = [loader.linear([each]) for each in spec.latent_matrices] or (None, None)
    block = loader.backend.experts(_router(spec, norms.before, loader), weights, spec.activation, into)
    if spec.shared or back:
        block = _Mixture(loader.backend, block, back, _shared_expert(spec, norms.before, loader))
    add_block = loader.add_to_residual(block, norms.after)
    return lambda hidden, batch: add_block(hidden, hidden, batch)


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
    if not spec.sigmoid:
        return router
    bias = loader.small(spec.sigmoid.bias_name, (spec.experts,))
    return replace(router, bias=bias, groups=spec.sigmoid.groups, top_groups=spec.sigmoid.top_groups)


def _is_stacked_by_transformers(spec: Routed, loader: LayerLoader) -> bool:
    if loader.prefix + spec.stacked_expert.names.down in loader.checkpoint:
        return True
    if any(loader.prefix + name in loader.checkpoint for name in _STACKED_NAMES):
        raise KvbatonError(
            "The experts were saved with save_original_format=False, which is not supported for this family. "
            "Load the model with transformers, and save it without that argument."
        )
    return False


def _leave_out_other_experts(spec: Routed, loader: LayerLoader) -> None:
    local, names = spec.local_experts(loader.shard.tp), (*spec.names.gate_up, spec.names.down)
    others = [number for number in range(spec.experts) if number not in local]
    if modules := tuple(f"{loader.prefix}{name.format(number)}." for number in others for name in names):
        unread = loader.checkpoint.unread(loader.prefix)
        loader.checkpoint.mark_as_read(name for name in unread if name.startswith(modules))


def _expert_weights(spec: Routed, loader: LayerLoader, is_stacked: bool) -> Iterator[ExpertWeights]:
    expert = spec.stacked_expert if is_stacked else spec.expert
    parts = expert.matrices(spec.within_expert(loader.shard.tp))
    for number in spec.local_experts(loader.shard.tp):
        entry = replace(loader, checkpoint=StackEntry(loader.checkpoint, number, spec.experts))
        read = (loader if "{}" in expert.names.down else entry).weights
        *gate_up, down = (read(part._replace(module=part.module.format(number))) for part in parts)
        yield ExpertWeights(gate_up, down)
