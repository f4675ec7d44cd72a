"""The kernel interface on the C library: packs weights, and fills in each kernel's arguments."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, CacheShape, Layers, Norm, OnHost, quantize
from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.step import Batch, Ints, SamplingBatch, StepOutput

AHEAD_BYTES = 256 << 20  # of the cache past its last slot in use are kept ready; the rest costs no memory yet
_PLANE_GAP = 288  # words, so that the planes do not compete for the same sets of a cache
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}


def _address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError("the kernels take contiguous float32 tensors")
    return tensor.data_ptr()


def _pad(tensor: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Adds zeros until both sizes are multiples of these."""
    extra = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    return F.pad(tensor, extra) if any(extra) else tensor.contiguous()


class PackedMatrix:
    def __init__(
        self, graph_runner: CpuGraphRunner, parts: list[Tensor], bias: Tensor | None, int8: bool
    ) -> None:
        """Two parts are a gate and an up projection, which share each panel half and half."""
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
        self._abi = abi.Matrix(
            self._weights.data_ptr(),
            _address(self._bias),
            _address(self._scales),
            _TYPES[dtype],
            inputs,
            self._outputs,
            len(parts) == 2,
            self._weights[0].nbytes,
        )
        self._inputs, self._use = inputs, ("project", inputs, len(parts))
        graph_runner.need_scratch(graph_runner.library.linear_scratch_bytes())

    def lookup(self, tokens: Ints) -> Tensor:
        out = self._graph_runner.buffer("lookup", len(tokens), self._inputs)
        self._graph_runner.call(
            "lookup", abi.Lookup(self._abi, tokens.ctypes.data, out.data_ptr()), len(tokens)
        )
        return out

    def project(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self._multiply(
            x, norm, self._graph_runner.buffer(self._use, len(x), self._outputs), accumulate=False
        )

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._multiply(x, None, residual, accumulate=True)

    def _multiply(self, x: Tensor, norm: Norm | None, out: Tensor, accumulate: bool) -> Tensor:
        rows = x.shape[0]
        operand = self._graph_runner.buffer("operand", rows, self._inputs + -self._inputs % 16 + 16)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0)
        arguments = abi.Linear(self._abi, *map(_address, (x, weight, operand, out)), accumulate, eps)
        self._graph_runner.call("linear", arguments, rows)
        return out


class PagedCache:
    def __init__(self, graph_runner: CpuGraphRunner, shape: CacheShape) -> None:
        self._graph_runner, self._shape = graph_runner, shape
        slabs = -(-shape.slots // abi.SLAB_SLOTS)
        sizes = (shape.layers, shape.heads, shape.head_size)
        self._data = graph_runner.arena.zeros(slabs, 2 * abi.SLAB_SLOTS * math.prod(sizes), dtype=shape.dtype)
        self._ready_bytes = 0
        self._abi = abi.KvCache(self._data.data_ptr(), _TYPES[shape.dtype], *sizes)
        self._head_starts: dict[tuple[int, ...], Ints] = {}

    def prepare(self, batch: Batch) -> Batch:
        slots, total = (int(batch.tables.max()) + 1) * batch.block_size, self._data.nbytes
        wanted = min(slots * total // self._shape.slots + AHEAD_BYTES, total)
        if wanted - self._ready_bytes > AHEAD_BYTES // 8 or self._ready_bytes < wanted == total:
            self._graph_runner.library.prefault(
                self._data.data_ptr() + self._ready_bytes, wanted - self._ready_bytes
            )
            self._ready_bytes = wanted
        return batch

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        a, graph_runner, head_size = attention, self._graph_runner, self._shape.head_size
        graph_runner.need_scratch(graph_runner.library.attention_scratch_bytes(len(a.rotation), head_size))
        out = graph_runner.buffer("attend", len(qkv), a.head_starts[-1] * head_size)
        head_starts = self._head_starts.setdefault(a.head_starts, np.array(a.head_starts, np.int32))
        arguments = abi.Attention(
            cache=self._abi,
            qkv=_address(qkv),
            out=_address(out),
            head_starts=head_starts.ctypes.data,
            rotation=_address(a.rotation),
            q_norm=_address(a.q_norm.weight if a.q_norm else None),
            k_norm=_address(a.k_norm.weight if a.k_norm else None),
            layer=a.layer,
            window=a.window or len(a.rotation),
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
        place = (len(slots), layers.start, len(layers), heads.start, len(heads))
        self._graph_runner.library.kv_copy(self._abi, wire.data_ptr(), to_cache, slots.ctypes.data, *place)


class NativeBackend(OnHost):
    def __init__(self, variant: str, cores: Sequence[int | None], max_rows: int, int8: bool = False) -> None:
        self._int8 = int8
        self.name = f"native {variant}"
        self.graph_runner = CpuGraphRunner(variant, cores, max_rows)

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, [weights], bias, self._int8)

    def gated_matrix(self, gate: Tensor, up: Tensor) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, [gate, up], None, self._int8)

    def kv_cache(self, shape: CacheShape) -> PagedCache:
        return PagedCache(self.graph_runner, shape)

    def compile(self, layers: Layers) -> Layers:
        return self.graph_runner.compile(layers)

    def sample(self, logits: Tensor, draws: SamplingBatch) -> StepOutput:
        rows, vocabulary = logits.shape
        tokens, logprobs = np.empty(rows, np.int32), np.empty(rows, np.float32)
        arrays = (array.ctypes.data for array in (draws.settings, draws.edits, tokens, logprobs))
        masks = (ctypes.c_char_p * len(draws.masks))(*draws.masks)
        self.graph_runner.need_scratch(self.graph_runner.library.sample_scratch_bytes(vocabulary))
        self.graph_runner.call(
            "sample", abi.Sample(_address(logits), *arrays, ctypes.addressof(masks), vocabulary), rows
        )
        return StepOutput(tokens.tolist(), logprobs.tolist())
