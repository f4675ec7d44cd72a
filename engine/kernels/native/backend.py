"""The back end on the C library: it fills in each kernel's arguments."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache, partial

import numpy as np
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation
from kvbaton.engine.kernels.grouped import to_groups
from kvbaton.engine.kernels.interface import (
    AttentionSpec,
    CacheShape,
    ExpertWeights,
    ForwardFn,
    RmsNorm,
    RouterSpec,
)
from kvbaton.engine.kernels.native.experts import NativeExperts
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import Pointer, array_of, c_dtype, ffi, floats, new, pointer
from kvbaton.engine.kernels.native.matrix import PackedMatrix
from kvbaton.engine.kernels.native.packing import Packer
from kvbaton.engine.kernels.native.quantize import quantize_groups
from kvbaton.engine.kernels.native.shared_weights import SharedWeights
from kvbaton.engine.kernels.torch_ops import CpuBackendMixin
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput

# How much of the KV cache is faulted in ahead of the highest slot in use. The rest costs no memory yet.
PREFAULT_BYTES = 256 << 20
_ACTIVATIONS: dict[Activation, str] = {"silu": "SILU", "gelu_pytorch_tanh": "GELU_TANH"}  # as in kernels.h


class NativeKvCache:
    def __init__(self, graph_runner: CpuGraphRunner, shape: CacheShape) -> None:
        self._graph_runner, self.shape = graph_runner, shape
        library, sizes = graph_runner.library, (shape.layers, shape.heads, shape.head_size)
        slab_slots = library.PAGE_TOKENS * library.SLAB_PAGES
        slabs = -(-shape.slots // slab_slots)
        self._data = graph_runner.arena.zeros(slabs, 2 * slab_slots * math.prod(sizes), dtype=shape.dtype)
        self._prefaulted_bytes = 0
        self._cache = new(
            "kv_cache",
            data=pointer(self._data),
            type=c_dtype(library, shape.dtype),
            layers=shape.layers,
            heads=shape.heads,
            head_size=shape.head_size,
        )
        self._head_starts: dict[tuple[int, ...], Ints] = {}

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        if len(batch.block_tables) < self.shape.tables:
            raise ValueError(f"{len(batch.block_tables)} block tables, but the cache has {self.shape.tables}")
        if self._prefaulted_bytes == (total := self._data.nbytes):
            return batch
        page_bytes = batch.block_size * total // self.shape.slots
        wanted = min((int(batch.block_tables.max()) + 1) * page_bytes + PREFAULT_BYTES, total)
        if wanted - self._prefaulted_bytes > PREFAULT_BYTES // 8 or self._prefaulted_bytes < wanted == total:
            # A queue of hand-offs may have reserved gigabytes below these pages. Faulting those in at once
            # would stall the whole process.
            start = max(
                self._prefaulted_bytes, wanted - PREFAULT_BYTES - batch.block_tables.size * page_bytes
            )
            self._graph_runner.library.prefault(self._cache.data + start, wanted - start)
            self._prefaulted_bytes = wanted
        return batch

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        a, graph_runner, head_size = attention, self._graph_runner, self.shape.head_size
        graph_runner.reserve_scratch(graph_runner.library.attention_scratch_bytes(len(a.cos_sin), head_size))
        out = graph_runner.buffer("attend", len(qkv), a.head_starts[-1] * head_size)
        head_starts = self._head_starts.setdefault(a.head_starts, np.array(a.head_starts, np.int32))
        arguments = new(
            "attention_arguments",
            cache=self._cache[0],
            qkv=floats(qkv),
            out=floats(out),
            head_starts=array_of("int32_t", head_starts),
            cos_sin=floats(a.cos_sin),
            q_norm=floats(a.q_norm.weight if a.q_norm else None),
            k_norm=floats(a.k_norm.weight if a.k_norm else None),
            table=a.table,
            layer=a.layer,
            window=a.window or len(a.cos_sin),
            eps=a.q_norm.eps if a.q_norm else 0,
        )
        graph_runner.call(["rotate_and_store", "attend"], arguments, len(qkv), batch)
        return out

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        self._copy(slots, layers, heads, wire, to_cache=False)

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        self._copy(slots, layers, heads, wire, to_cache=True)

    def _copy(self, slots: Ints, layers: range, heads: range, wire: Tensor, to_cache: bool) -> None:
        expected = (len(layers), 2, len(slots), len(heads), self.shape.head_size)
        if (wire.shape, wire.dtype) != (expected, self.shape.dtype) or not wire.is_contiguous():
            raise ValueError(f"KV of {wire.shape} in {wire.dtype}, not {expected} in {self.shape.dtype}")
        extent = (len(slots), layers.start, len(layers), heads.start, len(heads))
        library = self._graph_runner.library
        library.kv_copy(self._cache, pointer(wire), to_cache, array_of("int32_t", slots), *extent)


class NativeBackend(CpuBackendMixin):
    def __init__(self, graph_runner: CpuGraphRunner, quantization: str = "none") -> None:
        self.graph_runner, self._quantization = graph_runner, quantization
        self.name, library = f"native {graph_runner.variant}", graph_runner.library
        self._packer = Packer(library, graph_runner.arena)
        # Cached because a call into C releases the GIL, which the event loop would keep while the step waits.
        self._sample_scratch_bytes = cache(lambda size: library.sample_scratch_bytes(size))

    def for_another_model(self, quantization: str) -> "NativeBackend":
        return NativeBackend(self.graph_runner, quantization)

    def share_weights(self, description: str, weight_bytes: int) -> SharedWeights:
        """The matrices that are made from now on go into the host's file for this description."""
        shared = SharedWeights(self.graph_runner.variant, f"{description} {self._quantization}", weight_bytes)
        self._packer = Packer(self.graph_runner.library, shared)
        self.graph_runner.used_by_threads.append(shared)
        return shared

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, self._packer, self._pack([weights], sensitive), bias)

    def gated_matrix(self, gate: Weights, up: Weights, activation: Activation = "silu") -> PackedMatrix:
        return PackedMatrix(self.graph_runner, self._packer, self._pack_gated(gate, up, activation), None)

    def experts(
        self, router: RouterSpec, experts: Iterable[ExpertWeights], activation: Activation
    ) -> NativeExperts:
        logits = PackedMatrix(
            self.graph_runner, self._packer, self._packer.plain([router.weights], int8=False), None
        )
        packed = [(self._pack_gated(gate, up, activation), self._pack([down])) for gate, up, down in experts]
        return NativeExperts(self.graph_runner, router, logits, packed)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._scale(
            x, factor, None, self.graph_runner.buffer(("scale", factor), *x.shape), accumulate=False
        )

    def zeros_like(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape).float()

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        return self._scale(x, factor, norm, residual, accumulate=True)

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

    def _scale(self, x: Tensor, factor: float, norm: RmsNorm | None, out: Tensor, accumulate: bool) -> Tensor:
        arguments = new("scale_arguments", x=floats(x), out=floats(out), width=x.shape[1])
        arguments.factor, arguments.accumulate = factor, accumulate
        if norm:
            arguments.norm, arguments.eps = floats(norm.weight), norm.eps
        self.graph_runner.call(["scale_rows"], arguments, len(x))
        return out

    def _pack_gated(self, gate: Weights, up: Weights, activation: Activation) -> Pointer:
        matrix = self._pack([gate, up])
        matrix.activation = getattr(self.graph_runner.library, _ACTIVATIONS[activation])
        return matrix

    def _pack(self, parts: list[Weights], sensitive: bool = False) -> Pointer:
        quantize = partial(quantize_groups, self.graph_runner.variant)
        if groups := to_groups(parts, self._quantization, sensitive, quantize, not sensitive):
            return self._packer.grouped(groups)
        return self._packer.plain(list(map(widen, parts)), self._quantization == "int8")
