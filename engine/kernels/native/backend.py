"""The back end on the C library: it fills in each kernel's arguments."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from kvbaton.common.limits import MAX_TOP_LOGPROBS
from kvbaton.common.model.feed_forward import Activation, GatedActivation
from kvbaton.engine.kernels.interface import ForwardFn, Linear
from kvbaton.engine.kernels.native.cache import NativeKvCache
from kvbaton.engine.kernels.native.experts import NativeExperts
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import Pointer, array_of, ffi, floats, new
from kvbaton.engine.kernels.native.matrix import HeadMatrices, PackedMatrix, set_bias
from kvbaton.engine.kernels.native.packing import Packer
from kvbaton.engine.kernels.native.shared_weights import SharedWeights
from kvbaton.engine.kernels.specs import CacheShape, ExpertWeights, HeadNorm, QkNorm, RmsNorm, RouterSpec
from kvbaton.engine.kernels.torch_ops import CpuBackendMixin
from kvbaton.engine.kernels.weights import Weights
from kvbaton.engine.step import Ints, SamplingBatch, StepOutput

# As in weights.h.
_ACTIVATIONS: dict[Activation, str] = {
    "silu": "SILU",
    "gelu_pytorch_tanh": "GELU_TANH",
    "swigluoai": "SWIGLU_OAI",
    "relu2": "RELU2",
}


class NativeBackend(CpuBackendMixin):
    def __init__(self, graph_runner: CpuGraphRunner, quantization: str = "none") -> None:
        self.graph_runner, self._quantization = graph_runner, quantization
        self.name, library = f"native {graph_runner.variant}", graph_runner.library
        self._packer = Packer(graph_runner.variant, graph_runner.arena)
        # Cached because a call into C releases the GIL, which the event loop would keep while the step waits.
        self._sample_scratch_bytes = cache(lambda size: library.sample_scratch_bytes(size))

    def for_another_model(self, quantization: str) -> "NativeBackend":
        return NativeBackend(self.graph_runner, quantization)

    def share_weights(self, description: str, weight_bytes: int) -> SharedWeights:
        """The matrices that are made from now on go into the host's file for this description."""
        shared = SharedWeights(self.graph_runner.variant, f"{description} {self._quantization}", weight_bytes)
        self._packer = Packer(self.graph_runner.variant, shared)
        self.graph_runner.used_by_threads.append(shared)
        return shared

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, self._packer, self._pack([weights], sensitive), bias)

    def activated_matrix(self, gate_up: Sequence[Weights], activation: Activation = "silu") -> PackedMatrix:
        return PackedMatrix(self.graph_runner, self._packer, self._pack_activated(gate_up, activation), None)

    def head_matrices(self, weights: Tensor) -> HeadMatrices:
        return HeadMatrices(self.graph_runner, [self._packer.plain([each], int8=False) for each in weights])

    def experts(
        self,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None = None,
    ) -> NativeExperts:
        plain = self._packer.plain([router.weights], int8=False)
        logits, packed = PackedMatrix(self.graph_runner, self._packer, plain, router.logit_bias), []
        for each in experts:
            gate_up, down = self._pack_activated(each.gate_up, activation), self._pack([each.down])
            set_bias(self.graph_runner, gate_up, each.gate_up_bias)
            set_bias(self.graph_runner, down, each.down_bias)
            packed.append((gate_up, down))
        return NativeExperts(self.graph_runner, router, logits, packed, latent)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._scale(
            x, factor, None, self.graph_runner.buffer(("scale", factor), *x.shape), accumulate=False
        )

    def zeros_like(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape).float()

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        return self._scale(x, factor, norm, residual, accumulate=True)

    def gate(self, x: Tensor, logits: Tensor, activation: GatedActivation | None = None) -> Tensor:
        a = new("gate_arguments", x=floats(x), logits=floats(logits))
        a.width, a.logits_width = x.shape[1], logits.shape[1]
        if activation:
            a.activates, a.activation = True, getattr(self.graph_runner.library, _ACTIVATIONS[activation])
        self.graph_runner.call(["gate_rows"], a, len(x))
        return x

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        self.graph_runner.call(
            ["soft_cap"], new("soft_cap_arguments", x=floats(x), width=x.shape[1], cap=cap), len(x)
        )
        return x

    def join_columns(self, key: str, *parts: tuple[Tensor, range]) -> Tensor:
        rows, start = len(parts[0][0]), 0
        out = self.graph_runner.buffer(("columns", key), rows, sum(len(columns) for _, columns in parts))
        for x, columns in parts:
            a = new("copy_rows_arguments", source=floats(x) + columns.start, out=floats(out) + start)
            a.width, a.source_stride, a.out_stride = len(columns), x.shape[1], out.shape[1]
            self.graph_runner.call(["copy_rows"], a, rows)
            start += len(columns)
        return out

    def normalize_heads(self, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
        a = new("head_norm_arguments", x=floats(x), squares=floats(squares), weight=floats(norm.norm.weight))
        a.eps, a.head_size, a.group_heads, a.first_head = norm.constants
        a.heads, a.num_squares = x.shape[1] // norm.head_size, squares.shape[1]
        self.graph_runner.call(["normalize_heads"], a, len(x))
        return x

    def qk_mean_squares(self, qkv: Tensor, norm: QkNorm) -> Tensor:
        mean_squares = self.graph_runner.buffer("qk_mean_squares", len(qkv), 2)
        self._call_qk_norm("qk_mean_squares", qkv, mean_squares, norm)
        return mean_squares

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> Tensor:
        self._call_qk_norm("normalize_qk", qkv, mean_squares, norm)
        return qkv

    def kv_cache(self, shape: CacheShape) -> NativeKvCache:
        return NativeKvCache(self.graph_runner, shape)

    def compile(self, layers: ForwardFn) -> ForwardFn:
        return self.graph_runner.compile(layers)

    def deferred(self) -> AbstractContextManager[None]:
        return self.graph_runner.deferred()

    def wait(self) -> None:
        self.graph_runner.wait()

    def select_rows(self, hidden: Tensor, rows: Ints) -> Tensor:
        return self.graph_runner.copy_rows(hidden, "select_rows", len(rows), rows)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        rows, vocabulary = logits.shape
        tokens, logprobs = np.empty(rows, np.int32), np.empty(rows, np.float32)
        masks = ffi.new("uint8_t *[]", [array_of("uint8_t", mask) for mask in sampling.masks])
        arguments = new(
            "sample_arguments",
            logits=floats(logits),
            params=array_of("sampling_params", sampling.params),
            adjustments=array_of("logit_adjustment", sampling.adjustments),
            tokens=array_of("int32_t", tokens),
            logprobs=array_of("float", logprobs),
            masks=masks,
            vocabulary=vocabulary,
        )
        self.graph_runner.reserve_scratch(self._sample_scratch_bytes(vocabulary))
        self.graph_runner.call(["sample"], arguments, rows)
        self.wait()
        return StepOutput(tokens.tolist(), logprobs.tolist())

    def top_logits(self, logits: Tensor, tokens: Ints) -> Tensor:
        rows, vocabulary = logits.shape
        ids, gaps = top = np.empty((2, rows, min(MAX_TOP_LOGPROBS, vocabulary)), np.float32)
        a = new("top_logits_arguments", logits=floats(logits), tokens=array_of("int32_t", tokens))
        a.ids, a.gaps = array_of("float", ids), array_of("float", gaps)
        a.vocabulary, a.count = vocabulary, ids.shape[1]
        self.graph_runner.call(["top_logits"], a, rows)
        self.wait()
        return torch.from_numpy(top)

    def _call_qk_norm(self, kernel: str, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> None:
        weight = floats(norm.norm.weight)
        a = new("qk_norm_arguments", qkv=floats(qkv), mean_squares=floats(mean_squares), weight=weight)
        a.queries, a.keys, a.copied_keys, a.all_queries, a.all_keys = norm.constants
        a.width, a.eps = qkv.shape[1], norm.norm.eps
        self.graph_runner.call([kernel], a, len(qkv))

    def _scale(self, x: Tensor, factor: float, norm: RmsNorm | None, out: Tensor, accumulate: bool) -> Tensor:
        arguments = new("scale_arguments", x=floats(x), out=floats(out), width=x.shape[1])
        arguments.factor, arguments.accumulate = factor, accumulate
        if norm:
            arguments.norm, arguments.eps = floats(norm.weight), norm.eps
        self.graph_runner.call(["scale_rows"], arguments, len(x))
        return out

    def _pack_activated(self, gate_up: Sequence[Weights], activation: Activation) -> Pointer:
        matrix = self._pack(list(gate_up))
        matrix.activation = getattr(self.graph_runner.library, _ACTIVATIONS[activation])
        return matrix

    def _pack(self, parts: list[Weights], sensitive: bool = False) -> Pointer:
        return self._packer.pack(parts, self._quantization, sensitive)
