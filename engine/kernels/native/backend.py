"""The back end on the C library: it packs weights, and fills in each kernel's arguments."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.interface import (
    AttentionSpec,
    CacheShape,
    CpuBackendMixin,
    ForwardFn,
    RmsNorm,
    quantize,
)
from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput

# How much of the KV cache is faulted in ahead of the highest slot in use. The rest costs no memory yet.
PREFAULT_BYTES = 256 << 20
_PLANE_GAP = 288  # words between planes, so that they do not map to the same CPU cache sets
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError("the kernels take contiguous float32 tensors")
    return tensor.data_ptr()


def _pad(tensor: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Pads with zeros to a multiple of `rows` rows and of `columns` columns."""
    extra = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    return F.pad(tensor, extra) if any(extra) else tensor.contiguous()


class PackedMatrix:
    """Weights in the layout of planes, panels and rounds that kernels.h describes."""

    def __init__(
        self, graph_runner: CpuGraphRunner, parts: list[Tensor], bias: Tensor | None, int8: bool
    ) -> None:
        """`parts` is one matrix, or a gate and an up projection, which each fill half of every panel."""
        self._graph_runner = graph_runner
        self._outputs, inputs = parts[0].shape
        scales: list[Tensor] = []
        if int8:
            parts, scales = map(list, zip(*map(quantize, parts), strict=True))
        dtype = parts[0].dtype
        panel, depth = graph_runner.library.panel_columns(), graph_runner.library.word_depth(_TYPES[dtype])
        width, word = panel // len(parts), torch.int32 if depth * dtype.itemsize == 4 else torch.int16
        planes = graph_runner.library.weight_planes()
        panels, rounds = -(-self._outputs // width), -(-inputs // (depth * planes))
        plane = panels * rounds * panel
        self._weights = graph_runner.arena.zeros(planes, plane + _PLANE_GAP, dtype=word)
        packed = self._weights[:, :plane].unflatten(1, (panels, rounds, len(parts), width))
        for index, part in enumerate(parts):
            words = _pad(part, width, depth * planes).view(word).view(panels, width, rounds, planes)
            packed[:, :, :, index].copy_(words.permute(3, 0, 2, 1))
        self._bias = None if bias is None else _pad(bias.float()[:, None], panel).clone()
        self._scales = torch.stack([_pad(s, width).view(panels, width) for s in scales], 1) if int8 else None
        self._abi = abi.CMatrix(
            self._weights.data_ptr(),
            _address(self._bias),
            _address(self._scales),
            _TYPES[dtype],
            inputs,
            self._outputs,
            len(parts) == 2,
            self._weights[0].nbytes,
        )
        self._inputs, self._buffer_key = inputs, ("project", inputs, len(parts))
        graph_runner.reserve_scratch(graph_runner.library.linear_scratch_bytes())

    def lookup(self, tokens: Ints) -> Tensor:
        out = self._graph_runner.buffer("lookup", len(tokens), self._inputs)
        self._graph_runner.call(
            "lookup", abi.LookupArguments(self._abi, tokens.ctypes.data, out.data_ptr()), len(tokens)
        )
        return out

    def project(self, x: Tensor, norm: RmsNorm | None = None) -> Tensor:
        return self._multiply(
            x, norm, self._graph_runner.buffer(self._buffer_key, len(x), self._outputs), accumulate=False
        )

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._multiply(x, None, residual, accumulate=True)

    def _multiply(self, x: Tensor, norm: RmsNorm | None, out: Tensor, accumulate: bool) -> Tensor:
        rows = x.shape[0]
        operand = self._graph_runner.buffer("operand", rows, self._inputs + -self._inputs % 16 + 16)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0)
        arguments = abi.LinearArguments(self._abi, *map(_address, (x, weight, operand, out)), accumulate, eps)
        self._graph_runner.call("linear", arguments, rows)
        return out


class NativeKvCache:
    def __init__(self, graph_runner: CpuGraphRunner, shape: CacheShape) -> None:
        self._graph_runner, self._shape = graph_runner, shape
        slabs = -(-shape.slots // abi.SLAB_SLOTS)
        sizes = (shape.layers, shape.heads, shape.head_size)
        self._data = graph_runner.arena.zeros(slabs, 2 * abi.SLAB_SLOTS * math.prod(sizes), dtype=shape.dtype)
        self._prefaulted_bytes = 0
        self._abi = abi.CKvCache(self._data.data_ptr(), _TYPES[shape.dtype], *sizes)
        self._head_starts: dict[tuple[int, ...], Ints] = {}

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        slots, total = (int(batch.block_tables.max()) + 1) * batch.block_size, self._data.nbytes
        wanted = min(slots * total // self._shape.slots + PREFAULT_BYTES, total)
        if wanted - self._prefaulted_bytes > PREFAULT_BYTES // 8 or self._prefaulted_bytes < wanted == total:
            self._graph_runner.library.prefault(
                self._data.data_ptr() + self._prefaulted_bytes, wanted - self._prefaulted_bytes
            )
            self._prefaulted_bytes = wanted
        return batch

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        a, graph_runner, head_size = attention, self._graph_runner, self._shape.head_size
        graph_runner.reserve_scratch(graph_runner.library.attention_scratch_bytes(len(a.cos_sin), head_size))
        out = graph_runner.buffer("attend", len(qkv), a.head_starts[-1] * head_size)
        head_starts = self._head_starts.setdefault(a.head_starts, np.array(a.head_starts, np.int32))
        arguments = abi.AttentionArguments(
            cache=self._abi,
            qkv=_address(qkv),
            out=_address(out),
            head_starts=head_starts.ctypes.data,
            cos_sin=_address(a.cos_sin),
            q_norm=_address(a.q_norm.weight if a.q_norm else None),
            k_norm=_address(a.k_norm.weight if a.k_norm else None),
            layer=a.layer,
            window=a.window or len(a.cos_sin),
            eps=a.q_norm.eps if a.q_norm else 0,
        )
        graph_runner.call("rotate_and_store", arguments, len(qkv), batch)
        graph_runner.call("attend", arguments, len(qkv), batch)
        return out

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        self._copy(slots, layers, heads, wire, to_cache=False)

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        self._copy(slots, layers, heads, wire, to_cache=True)

    def _copy(self, slots: Ints, layers: range, heads: range, wire: Tensor, to_cache: bool) -> None:
        expected = (len(layers), 2, len(slots), len(heads), self._shape.head_size)
        if (wire.shape, wire.dtype) != (expected, self._shape.dtype) or not wire.is_contiguous():
            raise ValueError(f"KV of {wire.shape} in {wire.dtype}, not {expected} in {self._shape.dtype}")
        extent = (len(slots), layers.start, len(layers), heads.start, len(heads))
        self._graph_runner.library.kv_copy(self._abi, wire.data_ptr(), to_cache, slots.ctypes.data, *extent)


class NativeBackend(CpuBackendMixin):
    def __init__(self, variant: str, cores: Sequence[int | None], max_rows: int, int8: bool = False) -> None:
        self._int8 = int8
        self.name = f"native {variant}"
        self.graph_runner = CpuGraphRunner(variant, cores, max_rows)

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, [weights], bias, self._int8)

    def gated_matrix(self, gate: Tensor, up: Tensor) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, [gate, up], None, self._int8)

    def kv_cache(self, shape: CacheShape) -> NativeKvCache:
        return NativeKvCache(self.graph_runner, shape)

    def compile(self, layers: ForwardFn) -> ForwardFn:
        return self.graph_runner.compile(layers)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        rows, vocabulary = logits.shape
        tokens, logprobs = np.empty(rows, np.int32), np.empty(rows, np.float32)
        arrays = (array.ctypes.data for array in (sampling.params, sampling.adjustments, tokens, logprobs))
        masks = (ctypes.c_char_p * len(sampling.masks))(*sampling.masks)
        self.graph_runner.reserve_scratch(self.graph_runner.library.sample_scratch_bytes(vocabulary))
        self.graph_runner.call(
            "sample",
            abi.SampleArguments(_address(logits), *arrays, ctypes.addressof(masks), vocabulary),
            rows,
        )
        return StepOutput(tokens.tolist(), logprobs.tolist())
