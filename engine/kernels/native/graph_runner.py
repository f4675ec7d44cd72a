"""Runs the C kernels on a pool of threads, one call at a time or as a recorded list.

A recorded list is the CPU's version of a CUDA graph: the decoder's few hundred kernels cost one
call from Python, with one release of the GIL and one wake-up of the threads.
"""

import ctypes
import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.engine.kernels.interface import ForwardFn
from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.arena import Arena
from kvbaton.engine.step import ForwardBatch

_Call = tuple[str, ctypes.Structure]


class CpuGraphRunner:
    def __init__(self, variant: str, cores: Sequence[int | None], max_rows: int) -> None:
        """Starts a thread for each entry of `cores`, pinned to that core unless the entry is None."""
        threads = len(cores)
        self.library = abi.load(variant)
        self.arena = Arena()
        self._threads, self.max_rows = threads, max_rows
        self._pool = self.library.pool_open(
            threads, (ctypes.c_int * threads)(*(-1 if c is None else c for c in cores))
        )
        if not self._pool:
            raise KvbatonError(
                f"Could not start {threads} threads. Lower --threads.", Code.RESOURCE_EXHAUSTED
            )
        # Not at exit, when a step may still be running on another thread.
        weakref.finalize(self, self.library.pool_close, self._pool).atexit = False
        self._buffers: dict[tuple[Hashable, int], Tensor] = {}
        self._scratch = self.arena.zeros(threads, 0, dtype=torch.uint8)
        self._recording: list[_Call] | None = None

    def buffer(self, key: Hashable, rows: int, width: int) -> Tensor:
        """Returns the same memory for the same key and width, so that it stays in the CPU's cache."""
        if rows > self.max_rows:
            raise ValueError(f"{rows} rows, but the back end was made for {self.max_rows}")
        if (key, width) not in self._buffers:
            self._buffers[key, width] = self.arena.zeros(self.max_rows, width)
        return self._buffers[key, width][:rows]

    def reserve_scratch(self, bytes_per_thread: int) -> None:
        if bytes_per_thread > self._scratch.shape[1]:
            self._scratch = self.arena.zeros(
                self._threads, bytes_per_thread + -bytes_per_thread % 64, dtype=torch.uint8
            )

    def call(
        self, kernel: str, arguments: ctypes.Structure, rows: int, batch: ForwardBatch | None = None
    ) -> None:
        if self._recording is None:
            self._run(self._to_c_calls([(kernel, arguments)]), rows, batch)
        else:
            self._recording.append((kernel, arguments))

    def compile(self, layers: ForwardFn) -> ForwardFn:
        """Records `layers` at its first call. The row count and the batch are read at each replay."""
        calls: list[_Call] = []
        recorded: tuple[ctypes.Array[abi.CCall], Tensor] | None = None

        def replay(x: Tensor, batch: ForwardBatch) -> Tensor:
            nonlocal recorded
            rows, width = x.shape
            self.buffer(replay, rows, width).copy_(x)
            if recorded is None:
                self._recording = calls
                out = layers(self.buffer(replay, self.max_rows, width), batch)
                self._recording = None
                recorded = self._to_c_calls(calls), out
            self._run(recorded[0], rows, batch)
            return recorded[1][:rows]

        return replay

    def _to_c_calls(self, calls: list[_Call]) -> "ctypes.Array[abi.CCall]":
        """The result points into `calls`, which the caller must keep alive while it uses the result."""
        pointers = [
            abi.CCall(ctypes.cast(getattr(self.library, k), ctypes.c_void_p), ctypes.addressof(a))
            for k, a in calls
        ]
        return (abi.CCall * len(calls))(*pointers)

    def _run(self, calls: "ctypes.Array[abi.CCall]", rows: int, batch: ForwardBatch | None) -> None:
        c_batch = batch and abi.CBatch(
            batch.row_starts.ctypes.data,
            batch.start_positions.ctypes.data,
            batch.table_starts.ctypes.data,
            batch.block_tables.ctypes.data,
            len(batch.start_positions),
            batch.block_size,
        )
        scratch = self._scratch
        self.library.pool_run(
            self._pool, calls, len(calls), rows, c_batch, scratch.data_ptr(), scratch.shape[1]
        )
