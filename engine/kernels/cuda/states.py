"""Recurrent state in a GPU's KV pool, and the launches of the kernels in recurrent.py."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW
from kvbaton.engine.kernels.cuda import recurrent as kernels
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.recurrent import as_state_rows
from kvbaton.engine.kernels.specs import CacheShape, ConvolutionSpec, HeadNorm, RecurrenceSpec, StepLimits
from kvbaton.engine.kernels.static.device import padded
from kvbaton.engine.step import ForwardBatch, Ints

CHUNK_FIELDS = 5
TILE_ROWS, TILE_CHANNELS = 16, 128  # of every kernel but the recurrence
MATRIX_FLOATS = 1024  # for each program of the recurrence. It is one warp, so its sums need no barrier.


class CudaStates:
    def __init__(self, device: CudaDevice, shape: CacheShape, limits: StepLimits, pool: Tensor) -> None:
        assert shape.state
        self._device, self._layout, self._rows = device, shape.state, as_state_rows(pool, shape)
        # All steps share one buffer, because a CUDA graph reads the addresses that it was captured with.
        # A chunk loads one block, and saves at most two more than it has rows.
        self._max_chunks, max_blocks = limits.sequences, limits.rows + 3 * limits.sequences
        chunk_values = self._max_chunks * CHUNK_FIELDS
        self._metadata = device.zeros(chunk_values + max_blocks * (1 + shape.state.pages), dtype=torch.int32)
        self._blocks = self._metadata[chunk_values:]

    def prepare(self, batch: ForwardBatch) -> None:
        """Uploads the `chunks` and `blocks` of the kernels."""
        assert batch.states
        (loads, saves, save_rows), starts = batch.states, batch.row_starts
        loaded = np.where(batch.start_positions > 0, np.arange(len(loads)), -1)
        saved = len(loads) + np.searchsorted(save_rows, starts)
        chunks = np.stack([starts[:-1], starts[1:], loaded, saved[:-1], saved[1:]], 1)
        pages = np.vstack([loads, saves])[:, : self._layout.pages]
        blocks = np.column_stack([np.r_[np.zeros(len(loads), np.int32), save_rows], pages])
        packed = np.r_[padded(chunks, self._max_chunks, [0, 0, -1, 0, 0]).ravel(), blocks.ravel()]
        self._metadata[: len(packed)].copy_(self._device.upload(packed.astype(np.int32)))

    def recur(
        self, qkvz: Tensor, scalars: Tensor, spec: RecurrenceSpec, chunks: int
    ) -> tuple[Tensor, Tensor]:
        """`chunks` counts those of a graph's padding too."""
        device, rows, heads = self._device, len(qkvz), self._layout.heads
        qkv = qkvz.new_empty(rows, spec.convolution.bias.numel(), dtype=torch.float32)
        key_heads = device.constant_on_device(spec.key_heads)
        self._convolve(qkvz, qkv, spec.convolution, chunks, key_heads, spec.key_size)

        out, squares = qkv.new_empty(rows, heads * spec.value_size), qkv.new_empty(rows, spec.num_squares)
        keys = triton.next_power_of_2(spec.key_size)
        columns = min(max(MATRIX_FLOATS // keys, 8), triton.next_power_of_2(spec.value_size))
        by_head = (spec.decay, spec.step_bias, spec.skip)
        device.launch(
            kernels.recur_kernel,
            (chunks, heads, triton.cdiv(spec.value_size, columns)),
            *(*self._state_arguments(spec.convolution), qkv, scalars, out),
            *(None if each is None else device.constant_on_device(each) for each in by_head),
            *(*map(float, spec.step_limits), heads, spec.key_size, spec.value_size, keys, columns),
            num_warps=1,
        )
        if spec.num_squares > heads:
            squares.zero_()
        arguments = spec.value_size, spec.first_head, qkvz, qkvz.shape[1], spec.skip is None
        _launch_by_head(device, kernels.gate_heads_kernel, out, squares, *arguments)
        return out, squares

    def convolve(self, bcx: Tensor, spec: ConvolutionSpec, chunks: int) -> Tensor:
        out = bcx.new_empty(len(bcx), spec.bias.numel())
        self._convolve(bcx, out, spec, chunks, None, 0)
        return out

    def read(self, slots: Ints, layers: range, wire: Tensor) -> None:
        with self._device.on_copy_stream():
            wire.copy_(self._rows[self._index(slots, layers)], non_blocking=True)

    def write(self, slots: Ints, layers: range, wire: Tensor) -> None:
        with self._device.on_copy_stream():
            self._rows[self._index(slots, layers)] = self._device.upload(wire)

    def _index(self, slots: Ints, layers: range) -> tuple[slice, Tensor, Tensor]:
        pages, rows = self._device.upload(np.array(np.divmod(slots, self._layout.page_rows), np.int64))
        return slice(layers.start, layers.stop), pages, rows

    def _convolve(
        self,
        x: Tensor,
        out: Tensor,
        spec: ConvolutionSpec,
        chunks: int,
        key_heads: Tensor | None,
        key_size: int,
    ) -> None:
        heads, taps, channels = spec.weights.shape
        tile = 1 if chunks == len(x) else TILE_ROWS, min(triton.next_power_of_2(channels), TILE_CHANNELS)
        self._device.launch(
            kernels.convolve_kernel,
            (chunks, heads, triton.cdiv(channels, tile[1])),
            *(*self._state_arguments(spec), x, out),
            *map(self._device.constant_on_device, (spec.weights, spec.bias)),
            *(key_heads, x.shape[1], heads, channels, key_size, taps, triton.next_power_of_2(taps), *tile),
        )

    def _state_arguments(self, place: ConvolutionSpec) -> tuple[Tensor | int, ...]:
        layout, pool = self._layout, self._rows[place.layer]
        sizes = layout.pages, pool.stride(0), layout.page_rows * STATE_ROW, layout.head_rows * STATE_ROW
        return pool, self._metadata, self._blocks, place.group * layout.layer_pages, *sizes


def normalize_heads(device: CudaDevice, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
    weight, group = device.constant_on_device(norm.norm.weight), norm.group_heads
    arguments = norm.head_size, norm.first_head, weight, norm.norm.eps, group, triton.next_power_of_2(group)
    _launch_by_head(device, kernels.normalize_heads_kernel, x, squares, *arguments)
    return x


def _launch_by_head(
    device: CudaDevice,
    kernel: Any,
    x: Tensor,
    squares: Tensor,
    head_size: int,
    first_head: int,
    *others: object,
) -> None:
    heads = x.shape[1] // head_size
    sizes = heads, head_size, triton.next_power_of_2(head_size), TILE_ROWS, first_head, squares.shape[1]
    device.launch(kernel, (triton.cdiv(len(x), TILE_ROWS), heads), x, squares, len(x), *sizes, *others)
