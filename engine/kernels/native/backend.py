"""The back end on the C library: it packs weights, and fills in each kernel's arguments."""

import ctypes
import math
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.devices.core_table import RankCores
from kvbaton.engine.kernels.interface import (
    AttentionSpec,
    CacheShape,
    CpuBackendMixin,
    ForwardFn,
    RmsNorm,
    quantize,
)
from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.arena import Arena
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner, address_of
from kvbaton.engine.kernels.native.shared_weights import SharedWeights
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput

# How much of the KV cache is faulted in ahead of the highest slot in use. The rest costs no memory yet.
PREFAULT_BYTES = 256 << 20
_PLANE_GAP = 288  # words between planes, so that they do not map to the same CPU cache sets
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}


def _pad(tensor: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Pads with zeros to a multiple of `rows` rows and of `columns` columns."""
    extra = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    return F.pad(tensor, extra) if any(extra) else tensor.contiguous()


class PackedMatrix:
    """Weights in the layout of planes, panels and rounds that kernels.h describes."""

    def __init__(
        self,
        graph_runner: CpuGraphRunner,
        arena: Arena | SharedWeights,
        parts: list[Tensor],
        bias: Tensor | None,
        int8: bool,
    ) -> None:
        """`parts` is one matrix, or a gate and an up projection, which each fill half of every panel.

        If they are on torch's meta device, which has shapes but no data, the arena has them packed already.
        """
        self._graph_runner = graph_runner
        self._outputs, inputs = parts[0].shape
        dtype = torch.int8 if int8 else parts[0].dtype
        panel, depth = graph_runner.library.panel_columns(), graph_runner.library.word_depth(_TYPES[dtype])
        width, word = panel // len(parts), torch.int32 if depth * dtype.itemsize == 4 else torch.int16
        planes = graph_runner.library.weight_planes()
        panels, rounds = -(-self._outputs // width), -(-inputs // (depth * planes))
        plane = panels * rounds * panel
        self._weights = arena.zeros(planes, plane + _PLANE_GAP, dtype=word)
        self._scales = arena.zeros(panels, len(parts), width) if int8 else None
        packed = self._weights[:, :plane].unflatten(1, (panels, rounds, len(parts), width))
        for index, part in enumerate([] if parts[0].is_meta else parts):
            if self._scales is not None:
                part, scales = quantize(part)
                self._scales[:, index] = _pad(scales, width).view(panels, width)
            words = _pad(part, width, depth * planes).view(word).view(panels, width, rounds, planes)
            packed[:, :, :, index].copy_(words.permute(3, 0, 2, 1))
        self._bias = None if bias is None else _pad(bias.float()[:, None], panel).clone()
        self._abi = abi.CMatrix(
            self._weights.data_ptr(),
            address_of(self._bias),
            address_of(self._scales),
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
            ["lookup"], abi.LookupArguments(self._abi, tokens.ctypes.data, out.data_ptr()), len(tokens)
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
        arguments = abi.LinearArguments(
            self._abi, *map(address_of, (x, weight, operand, out)), accumulate, eps
        )
        self._graph_runner.call(abi.LINEAR, arguments, rows)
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
        if self._prefaulted_bytes == (total := self._data.nbytes):
            return batch
        slots = (int(batch.block_tables.max()) + 1) * batch.block_size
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
            qkv=address_of(qkv),
            out=address_of(out),
            head_starts=head_starts.ctypes.data,
            cos_sin=address_of(a.cos_sin),
            q_norm=address_of(a.q_norm.weight if a.q_norm else None),
            k_norm=address_of(a.k_norm.weight if a.k_norm else None),
            layer=a.layer,
            window=a.window or len(a.cos_sin),
            eps=a.q_norm.eps if a.q_norm else 0,
        )
        graph_runner.call(abi.ATTENTION, arguments, len(qkv), batch)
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
    def __init__(self, variant: str, cores: RankCores, max_rows: int, int8: bool = False) -> None:
        self._int8 = int8
        self.name = f"native {variant}"
        self.graph_runner = CpuGraphRunner(variant, cores, max_rows)
        self._weights_arena: Arena | SharedWeights = self.graph_runner.arena
        # Cached because a call into C releases the GIL, which the event loop would keep while the step waits.
        self._sample_scratch_bytes = cache(lambda size: abi.load(variant).sample_scratch_bytes(size))

    def share_weights(self, description: str, weight_bytes: int) -> SharedWeights:
        """The matrices that are made from now on go into the host's file for this description."""
        self._weights_arena = SharedWeights(self.graph_runner.library, description, weight_bytes)
        self.graph_runner.used_by_threads.append(self._weights_arena)
        return self._weights_arena

    @property
    def cores_wanted(self) -> bool:
        return self.graph_runner.cores_wanted

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, self._weights_arena, [weights], bias, self._int8)

    def gated_matrix(self, gate: Tensor, up: Tensor) -> PackedMatrix:
        return PackedMatrix(self.graph_runner, self._weights_arena, [gate, up], None, self._int8)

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
        arrays = (array.ctypes.data for array in (sampling.params, sampling.adjustments, tokens, logprobs))
        masks = (ctypes.c_char_p * len(sampling.masks))(*sampling.masks)
        self.graph_runner.reserve_scratch(self._sample_scratch_bytes(vocabulary))
        self.graph_runner.call(
            ["sample"],
            abi.SampleArguments(address_of(logits), *arrays, ctypes.addressof(masks), vocabulary),
            rows,
        )
        self.wait()
        return StepOutput(tokens.tolist(), logprobs.tolist())
