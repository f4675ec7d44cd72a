"""Every kernel in plain torch: the tests' reference, and the CPU fallback if no C kernels were built."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW
from kvbaton.common.model.feed_forward import Activation
from kvbaton.engine.kernels import qk_norm, recurrent
from kvbaton.engine.kernels.dense_adapters import DenseAdapters, stack_adapters
from kvbaton.engine.kernels.dense_experts import DenseExperts
from kvbaton.engine.kernels.interface import (
    AttentionSpec,
    CacheShape,
    ConvolutionSpec,
    ExpertWeights,
    ForwardFn,
    HeadNorm,
    Linear,
    LoraWeights,
    QkNorm,
    RecurrenceSpec,
    RmsNorm,
    RouterSpec,
)
from kvbaton.engine.kernels.torch_ops import CpuBackendMixin, activate_and_multiply, gate, saturate
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput


def _rms_norm(x: Tensor, norm: RmsNorm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


@dataclass(frozen=True)
class TorchMatrix:
    weights: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None  # if set, the weights are any gate and then an up projection

    def lookup(self, tokens: Ints) -> Tensor:
        ids = torch.tensor(tokens)
        inside = (ids >= 0) & (ids < len(self.weights))
        return self.weights[ids * inside].float() * inside[:, None]

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        out = F.linear(saturate(_rms_norm(x, norm), self.weights.dtype), self.weights, self.bias).float()
        return activate_and_multiply(out, self.activation) if self.activation else out

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return residual + self.project(x)

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> DenseAdapters:
        a, b, owners = stack_adapters(adapters)
        matrices = replace(self, activation=None), self.activation, TorchMatrix(a), TorchMatrix(b)
        return DenseAdapters(*matrices, owners, lambda batch: torch.from_numpy(batch.row_adapters()))


class TorchKvCache:
    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._pages = torch.empty(
            shape.layers, shape.slots, 2, shape.heads, shape.head_size, dtype=shape.dtype
        )
        self._data = self._pages.transpose(1, 2)

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        return batch

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        keys, values = self._data[attention.layer]  # [slots, KV heads, head size]
        _, heads, head_size = keys.shape
        queries_per_kv = torch.tensor(attention.head_starts).diff()
        blocks, out = batch.block_tables[attention.table], []
        for chunk, start in enumerate(batch.start_positions.tolist()):
            rows = qkv[batch.row_starts[chunk] : batch.row_starts[chunk + 1]].unflatten(1, (-1, head_size))
            q, k, v = rows.split([attention.head_starts[-1], heads, heads], dim=1)
            end = start + len(rows)
            window = attention.window or end
            positions = torch.arange(max(start + 1 - window, 0), end)  # those that any of its queries sees
            table = torch.tensor(blocks[batch.table_starts[chunk] : batch.table_starts[chunk + 1]])
            slots = table[positions // batch.block_size] * batch.block_size + positions % batch.block_size
            cos_sin, new_slots = attention.cos_sin[start:end], slots[-len(rows) :]
            keys[new_slots] = saturate(_apply_rope(_rms_norm(k, attention.k_norm), cos_sin), keys.dtype)
            values[new_slots] = saturate(v, values.dtype)

            q = _apply_rope(_rms_norm(q, attention.q_norm), cos_sin)
            k, v = (x[slots].float().repeat_interleave(queries_per_kv, dim=1) for x in (keys, values))
            distance = positions[-len(rows) :, None] - positions
            visible = (distance >= 0) & (distance < window)
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head size]
            out.append(F.scaled_dot_product_attention(q, k, v, visible)[0].transpose(0, 1).flatten(1))
        return torch.cat(out)

    def recur(
        self, qkvz: Tensor, scalars: Tensor, recurrence: RecurrenceSpec, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        arguments = recurrent.recurrence_arguments(recurrence)
        out, squares = self._run_tiles(
            recurrent.recur, [qkvz, scalars], arguments, recurrence.convolution, batch
        )
        return out, squares

    def convolve(self, bcx: Tensor, convolution: ConvolutionSpec, batch: ForwardBatch) -> Tensor:
        arguments = convolution.weights, convolution.bias
        return self._run_tiles(recurrent.convolve, [bcx], arguments, convolution, batch)[0]

    def read_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        wire.copy_(self._state_rows[self._state_index(slots, layers)])

    def write_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._state_rows[self._state_index(slots, layers)] = wire

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        wire.copy_(self._view(layers, heads)[:, :, torch.tensor(slots)])

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        self._view(layers, heads)[:, :, torch.tensor(slots)] = wire

    def _run_tiles(
        self,
        kernel: Callable[..., tuple[Tensor, ...]],
        inputs: list[Tensor],
        arguments: tuple[object, ...],
        place: ConvolutionSpec,
        batch: ForwardBatch,
    ) -> list[Tensor]:
        layout, states, outputs = self.shape.state, batch.states, []
        assert layout
        assert states
        state, layer = (
            torch.empty(1, layout.heads, layout.head_rows * STATE_ROW),
            range(place.layer, place.layer + 1),
        )

        def slots(pages: Ints) -> Ints:
            index, row = np.divmod(np.arange(layout.heads * layout.head_rows), layout.page_rows)
            found: Ints = pages[place.group * layout.layer_pages + index] * layout.page_rows + row
            return found

        for chunk in range(len(batch.start_positions)):
            state = torch.zeros_like(state)
            if batch.start_positions[chunk]:
                self.read_state(slots(states.loads[chunk]), layer, state.view(1, -1, STATE_ROW))
            for first, end in recurrent.tiles_of(batch, chunk, recurrent.TILE_ROWS):
                tile = (each[None, first:end] for each in inputs)
                state, *results = kernel(state, torch.tensor([end - first]), *tile, *arguments)
                outputs.append(results)
                for pages in states.saves[states.save_rows == end - 1]:
                    self.write_state(slots(pages), layer, state.view(1, -1, STATE_ROW))
        return [torch.cat(each, 1)[0] for each in zip(*outputs, strict=True)]

    @property
    def _state_rows(self) -> Tensor:
        return recurrent.as_state_rows(self._pages, self.shape)

    def _state_index(self, slots: Ints, layers: range) -> tuple[slice, Tensor, Tensor]:
        assert self.shape.state
        pages, rows = np.divmod(slots, self.shape.state.page_rows)
        return slice(layers.start, layers.stop), torch.tensor(pages), torch.tensor(rows)

    def _view(self, layers: range, heads: range) -> Tensor:
        return self._data[layers.start : layers.stop, :, :, heads.start : heads.stop]


def _apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].unbind(2)  # [tokens, 1, head size / 2]
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class TorchBackend(CpuBackendMixin):
    name = "torch"

    def for_another_model(self, quantization: str) -> "TorchBackend":
        return self

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> TorchMatrix:
        return TorchMatrix(
            widen(weights).clone(), None if bias is None else bias.to(weights.dtype, copy=True)
        )

    def activated_matrix(self, gate_up: Sequence[Weights], activation: Activation = "silu") -> TorchMatrix:
        return TorchMatrix(torch.cat(list(map(widen, gate_up))), activation=activation)

    def experts(
        self,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None = None,
    ) -> DenseExperts:
        return DenseExperts(self, router, experts, activation, latent)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros(x.shape)

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        return residual + _rms_norm(x, norm) * factor

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return gate(x, logits)

    def normalize_heads(self, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
        return recurrent.normalize_heads(x, squares, norm.norm.weight, *norm.constants)

    def qk_mean_squares(self, qkv: Tensor, norm: QkNorm) -> Tensor:
        return qk_norm.qk_mean_squares(qkv, *norm.constants)

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> Tensor:
        return qk_norm.normalize_qk(qkv, mean_squares, norm.norm.weight, norm.norm.eps, norm.queries)

    def kv_cache(self, shape: CacheShape) -> TorchKvCache:
        return TorchKvCache(shape)

    def compile(self, layers: ForwardFn) -> ForwardFn:
        return layers

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        sampled = StepOutput([], [])
        for row, params, allowed in zip(
            logits, sampling.params, sampling.allowed(logits.shape[1]), strict=True
        ):
            adjustments = sampling.adjustments[params["first_adjustment"] :][: params["num_adjustments"]]
            ids, penalty, offset = (
                torch.tensor(adjustments[name].copy()) for name in ("token", "penalty", "offset")
            )
            adjusted = row.nan_to_num()
            adjusted[ids] = (
                torch.where(adjusted[ids] > 0, adjusted[ids] / penalty, adjusted[ids] * penalty) + offset
            )
            adjusted[torch.from_numpy(~allowed)] = -torch.inf
            token = _sample_token(adjusted, params) if params["temperature"] else int(adjusted.argmax())
            sampled.tokens.append(token)
            sampled.logprobs.append(float(row.log_softmax(0)[token]) if params["wants_logprob"] else 0.0)
        return sampled


def _sample_token(logits: Tensor, params: np.void) -> int:
    weights = ((logits - logits.max()).double() / float(params["temperature"])).exp().nan_to_num()
    if 0 < params["top_k"] < len(weights):
        weights[weights < weights.topk(int(params["top_k"])).values[-1]] = 0
    if params["top_p"] < 1:
        descending = weights.sort(descending=True).values
        cumulative = descending.cumsum(0)
        weights[
            weights < descending[torch.searchsorted(cumulative, cumulative[-1] * float(params["top_p"]))]
        ] = 0
    weights[weights < float(params["min_p"])] = 0
    cumulative = weights.cumsum(0)
    return min(
        int(torch.searchsorted(cumulative, cumulative[-1] * float(params["uniform"]), right=True)),
        len(logits) - 1,
    )
