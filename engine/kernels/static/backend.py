"""The kernel interface in static shapes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.interface import CacheShape, KvCache, Layers, Limits, Norm, WarmupShape, likeliest
from kvbaton.engine.kernels.static.attention import PlainCache
from kvbaton.engine.kernels.static.cache import normalise
from kvbaton.engine.kernels.static.device import Device, bucket_of, buckets, padded
from kvbaton.engine.kernels.static.sampler import sample
from kvbaton.engine.step import Ints, SamplingBatch, StepOutput


@dataclass(frozen=True)
class StaticMatrix:
    device: Device
    weights: Tensor
    bias: Tensor | None = None
    gated: bool = False

    def lookup(self, tokens: Ints) -> Tensor:
        return self.device.program(_lookup)(self.weights, self.device.upload(tokens))

    def project(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        weight, eps = (self.device.resident(norm.weight), norm.eps) if norm else (None, 0)
        return self.device.program(_project)(x, self.weights, self.bias, weight, eps, self.gated)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self.device.program(_add_to)(residual, x, self.weights, self.bias)


class StaticBackend:
    name = "static"

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device, self.limits = device, limits
        self._draws = buckets(limits.draws, growth=4)

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> StaticMatrix:
        upload = self.device.upload
        return StaticMatrix(self.device, upload(weights), None if bias is None else upload(bias))

    def gated_matrix(self, gate: Tensor, up: Tensor) -> StaticMatrix:
        return StaticMatrix(self.device, self.device.upload(torch.cat([gate, up])), gated=True)

    def kv_cache(self, shape: CacheShape) -> KvCache:
        return PlainCache(self.device, shape, self.limits)

    def upload(self, x: Tensor) -> Tensor:
        return self.device.upload(x)

    def select(self, hidden: Tensor, rows: Ints) -> Tensor:
        index = self.device.upload(padded(rows, bucket_of(len(rows), self._draws)))
        return self.device.program(torch.index_select)(hidden, 0, index)

    def sample(self, logits: Tensor, draws: SamplingBatch) -> StepOutput:
        return sample(self.device, logits, draws)

    def likeliest(self, logits: Tensor, tokens: Ints) -> Tensor:
        return self.device.program(likeliest)(logits, self.device.upload(padded(tokens, len(logits)))).cpu()

    def wait(self) -> None:
        self.device.wait()

    def compile(self, layers: Layers) -> Layers:
        return layers

    def warmup_shapes(self) -> list[WarmupShape]:
        return [
            WarmupShape(rows, prompt=rows > 1 and draws == self._draws[0], draws=draws)
            for rows in buckets(self.limits.rows)
            for draws in self._draws
        ]


def _lookup(weights: Tensor, tokens: Tensor) -> Tensor:
    inside = tokens.clamp(0, len(weights) - 1)
    return torch.where((tokens == inside)[:, None], weights.index_select(0, inside).float(), 0)


def _project(
    x: Tensor, weights: Tensor, bias: Tensor | None, norm: Tensor | None, eps: float, gated: bool
) -> Tensor:
    if weights.dtype == torch.float16 and weights.device.type == "xla":  # which would also sum in float16
        weights = weights.float()
    limit = torch.finfo(weights.dtype).max
    out = F.linear(normalise(x, norm, eps).clamp(-limit, limit).to(weights.dtype), weights).float()
    if gated:
        gate, up = out.chunk(2, dim=-1)
        return F.silu(gate) * up
    return out if bias is None else out + bias


def _add_to(residual: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return residual + _project(x, weights, bias, None, 0, False)
