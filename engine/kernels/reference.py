"""Every kernel in plain torch: the reference in tests, and the CPU path where nothing was compiled."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, CacheShape, Layers, Norm, OnHost, saturate
from kvbaton.engine.step import Batch, Ints, SamplingBatch, StepOutput


def _normalise(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


@dataclass(frozen=True)
class TorchMatrix:
    weights: Tensor
    bias: Tensor | None = None
    gated: bool = False

    def lookup(self, tokens: Ints) -> Tensor:
        ids = torch.tensor(tokens)
        inside = (ids >= 0) & (ids < len(self.weights))
        return self.weights[ids * inside].float() * inside[:, None]

    def project(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        out = F.linear(saturate(_normalise(x, norm), self.weights.dtype), self.weights, self.bias).float()
        if self.gated:
            gate, up = out.chunk(2, dim=-1)
            return F.silu(gate) * up
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual + self.project(x)


class TorchKvCache:
    def __init__(self, shape: CacheShape) -> None:
        self._data = torch.empty(
            shape.layers, 2, shape.slots, shape.heads, shape.head_size, dtype=shape.dtype
        )

    def prepare(self, batch: Batch) -> Batch:
        return batch

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        keys, values = self._data[attention.layer]  # [slots, KV heads, head size]
        _, heads, head_size = keys.shape
        groups = torch.tensor(attention.head_starts).diff()
        out = []
        for chunk, start in enumerate(batch.positions.tolist()):
            rows = qkv[batch.row_starts[chunk] : batch.row_starts[chunk + 1]].unflatten(1, (-1, head_size))
            q, k, v = rows.split([attention.head_starts[-1], heads, heads], dim=1)
            positions = torch.arange(start + len(rows))
            table = torch.tensor(batch.tables[batch.table_starts[chunk] : batch.table_starts[chunk + 1]])
            slots = table[positions // batch.block_size] * batch.block_size + positions % batch.block_size
            rotation = attention.rotation[start : len(positions)]
            keys[slots[start:]] = saturate(_rotate(_normalise(k, attention.k_norm), rotation), keys.dtype)
            values[slots[start:]] = saturate(v, values.dtype)

            q = _rotate(_normalise(q, attention.q_norm), rotation)
            k, v = (x[slots].float().repeat_interleave(groups, dim=1) for x in (keys, values))
            distance = positions[start:, None] - positions
            visible = (distance >= 0) & (distance < (attention.window or len(positions)))
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head size]
            out.append(F.scaled_dot_product_attention(q, k, v, visible)[0].transpose(0, 1).flatten(1))
        return torch.cat(out)

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        wire.copy_(self._part(layers, heads)[:, :, torch.tensor(slots)])

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        self._part(layers, heads)[:, :, torch.tensor(slots)] = wire

    def _part(self, layers: range, heads: range) -> Tensor:
        return self._data[layers.start : layers.stop, :, :, heads.start : heads.stop]


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].unbind(2)  # [tokens, 1, head size / 2]
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class TorchBackend(OnHost):
    name = "torch"

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> TorchMatrix:
        return TorchMatrix(weights.clone(), None if bias is None else bias.to(weights.dtype, copy=True))

    def gated_matrix(self, gate: Tensor, up: Tensor) -> TorchMatrix:
        return TorchMatrix(torch.cat([gate, up]), gated=True)

    def kv_cache(self, shape: CacheShape) -> TorchKvCache:
        return TorchKvCache(shape)

    def compile(self, layers: Layers) -> Layers:
        return layers

    def sample(self, logits: Tensor, draws: SamplingBatch) -> StepOutput:
        sampled = StepOutput([], [])
        for row, draw, allowed in zip(logits, draws.settings, draws.allowed(logits.shape[1]), strict=True):
            edits = draws.edits[draw["first_edit"] :][: draw["edits"]]
            ids, penalty, offset = (
                torch.tensor(edits[name].copy()) for name in ("token", "penalty", "offset")
            )
            edited = row.nan_to_num()
            edited[ids] = torch.where(edited[ids] > 0, edited[ids] / penalty, edited[ids] * penalty) + offset
            edited[torch.from_numpy(~allowed)] = -torch.inf
            token = _pick(edited, draw) if draw["temperature"] else int(edited.argmax())
            sampled.tokens.append(token)
            sampled.logprobs.append(float(row.log_softmax(0)[token]) if draw["wants_logprob"] else 0.0)
        return sampled


def _pick(logits: Tensor, draw: np.void) -> int:
    weights = ((logits - logits.max()).double() / float(draw["temperature"])).exp().nan_to_num()
    if 0 < draw["top_k"] < len(weights):
        weights[weights < weights.topk(int(draw["top_k"])).values[-1]] = 0
    if draw["top_p"] < 1:
        heaviest = weights.sort(descending=True).values
        running = heaviest.cumsum(0)
        weights[weights < heaviest[torch.searchsorted(running, running[-1] * float(draw["top_p"]))]] = 0
    weights[weights < float(draw["min_p"])] = 0
    running = weights.cumsum(0)
    return min(
        int(torch.searchsorted(running, running[-1] * float(draw["uniform"]), right=True)), len(logits) - 1
    )
