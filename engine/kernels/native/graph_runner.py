"""Runs the C kernels on a pool of threads: one call at a time, or a whole step's at once.

A recorded list of calls is the CPU's version of a CUDA graph: the decoder's few hundred kernels cost one
call from Python, with one release of the GIL and one wake-up of the threads.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import count, groupby

import numpy as np
import torch
from torch import Tensor

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.engine.devices.core_table import RankCores
from kvbaton.engine.kernels.interface import ForwardFn
from kvbaton.engine.kernels.native.arena import Arena
from kvbaton.engine.kernels.native.library import Pointer, array_of, ffi, floats, load, new, pointer
from kvbaton.engine.kernels.native.recording import OnlyViews
from kvbaton.engine.step import NO_ADAPTERS, ForwardBatch, Ints

ADAPTER_TILE_ROWS = 30  # whole register tiles, within one of AMX's

_Call = tuple[Pointer, Pointer]  # a kernel and its arguments


class CpuGraphRunner:
    def __init__(self, variant: str, cores: RankCores, max_rows: int) -> None:
        """Starts a thread for each core of the table, which runs whenever this rank may use that core."""
        self.library = load(variant)
        self._kernel: Callable[[str], Pointer] = cache(partial(ffi.addressof, self.library))
        self.variant, self.arena, self.max_rows = variant, Arena(), max_rows
        table, threads = cores.table, len(cores.rights)
        self.threads, self._batch_numbers = threads, count()
        leases, rights = array_of("uint8_t", table.leases), array_of("uint8_t", cores.rights)
        cpus = array_of("int32_t", table.cpus)
        self._pool = self.library.pool_open(threads, cpus, leases, rights, cores.row + 1)
        if not self._pool:
            raise KvbatonError(
                f"Could not start {threads} threads. Lower --threads.", Code.RESOURCE_EXHAUSTED
            )
        self.used_by_threads: list[object] = [table, self.arena]  # it is freed only after they have ended
        # Not at exit, when a step may still be running on another thread.
        weakref.finalize(
            self, _close, self.library.pool_close, self._pool, self.used_by_threads
        ).atexit = False
        self._buffers: dict[tuple[Hashable, int], Tensor] = {}
        # Slicing a tensor releases the GIL, and the event loop would then keep it while the step waits.
        self._first_rows: Callable[[Tensor, int], Tensor] = lru_cache(4096)(lambda all, rows: all[:rows])
        self._scratch = self.arena.zeros(threads + 1, 0, dtype=torch.uint8)
        self._recording: list[_Call] | None = None
        self._queued: list[tuple[_CallList, int, ForwardBatch | None]] = []  # each with its rows
        self._queued_indices: list[Ints] = []  # kept until the calls that point to them have run
        self._deferring = False

    def buffer(self, key: Hashable, rows: int, width: int) -> Tensor:
        """Returns the same memory for the same key and width, so that it stays in the CPU's cache."""
        if rows > self.max_rows:
            raise ValueError(f"{rows} rows, but the back end was made for {self.max_rows}")
        if (key, width) not in self._buffers:
            self._buffers[key, width] = self.arena.zeros(self.max_rows, width)
        return self._first_rows(self._buffers[key, width], rows)

    def reserve_scratch(self, bytes_per_thread: int) -> None:
        threads, reserved = self._scratch.shape
        if bytes_per_thread > reserved:
            self._scratch = self.arena.zeros(
                threads, bytes_per_thread + -bytes_per_thread % 64, dtype=torch.uint8
            )

    def call(
        self, kernels: Sequence[str], arguments: Pointer, rows: int, batch: ForwardBatch | None = None
    ) -> None:
        """Runs these kernels in turn, all with the same arguments."""
        calls = [(self._kernel(kernel), arguments) for kernel in kernels]
        if self._recording is None:
            self.launch(_CallList(calls), rows, batch)
        else:
            self._recording += calls

    def copy_rows(self, source: Tensor, key: Hashable, rows: int, indices: Ints | None = None) -> Tensor:
        """Copies those rows of `source` that `indices` names, or else its first, to the buffer `key`."""
        out = self.buffer(key, rows, width := source.shape[1])
        arguments = new("copy_rows_arguments", source=floats(source), out=pointer(out), width=width)
        arguments.source_stride = arguments.out_stride = width
        if indices is not None:
            arguments.indices = array_of("int32_t", indices)
            self._queued_indices.append(indices)
        self.call(["copy_rows"], arguments, rows)
        return out

    def compile(self, layers: ForwardFn) -> ForwardFn:
        """Records `layers` at its first call. The row count and the batch are read at each replay."""
        recorded: tuple[_CallList, Tensor] | None = None

        def replay(x: Tensor, batch: ForwardBatch) -> Tensor:
            nonlocal recorded
            rows, width = x.shape
            self.copy_rows(x, replay, rows)
            if recorded is None:
                recorded = self.record(layers, self.buffer(replay, self.max_rows, width), batch)
            self.launch(recorded[0], rows, batch)
            return self._first_rows(recorded[1], rows)

        return replay

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring, self._queued = False, []

    def wait(self) -> None:
        """Runs the queued calls."""
        queued, self._queued = self._queued, []
        if not queued:
            return
        batches = {id(batch): batch for *_, batch in queued if batch}
        tiles = {key: _adapter_tiles(batch) for key, batch in batches.items()}
        c_batches = {key: _c_batch(batches[key], tiles[key], next(self._batch_numbers)) for key in batches}
        segments = [
            (calls.array, len(calls.array), rows, c_batches.get(id(batch), ffi.NULL))
            for calls, rows, batch in queued
        ]
        self.library.pool_run(
            self._pool, segments, len(queued), pointer(self._scratch), self._scratch.shape[1]
        )
        self._queued_indices.clear()

    def record(self, layers: ForwardFn, x: Tensor, batch: ForwardBatch) -> tuple["_CallList", Tensor]:
        self._recording = []
        try:
            with OnlyViews():
                out = layers(x, batch)
            return _CallList(self._recording), out
        finally:
            self._recording = None

    def launch(self, calls: "_CallList", rows: int, batch: ForwardBatch | None) -> None:
        self._queued.append((calls, rows, batch))
        if not self._deferring:
            self.wait()


class _CallList:
    def __init__(self, calls: list[_Call]) -> None:
        self._calls = calls  # the array points to their arguments
        self.array = ffi.new("call[]", calls)


def _c_batch(batch: ForwardBatch, adapter_tiles: Ints, number: int) -> Pointer:
    c_batch = new(
        "batch",
        row_starts=array_of("int32_t", batch.row_starts),
        start_positions=array_of("int32_t", batch.start_positions),
        table_starts=array_of("int32_t", batch.table_starts),
        block_tables=array_of("int32_t", batch.block_tables),
        adapter_tiles=array_of("adapter_tile", adapter_tiles),
        chunks=len(batch.start_positions),
        table_entries=batch.block_tables.shape[1],
        num_adapter_tiles=len(adapter_tiles),
        block_size=batch.block_size,
        number=number,
    )
    if batch.states:
        c_batch.state_loads, c_batch.state_saves, c_batch.save_rows = (
            array_of("int32_t", a) for a in batch.states
        )
        c_batch.num_saves, c_batch.state_pages = batch.states.saves.shape
    return c_batch


def _adapter_tiles(batch: ForwardBatch) -> Ints:
    """[tiles, (adapter, first row, end)]: consecutive rows that have the same adapter."""
    if not len(batch.adapters):
        return NO_ADAPTERS
    tiles, start, height = [], 0, ADAPTER_TILE_ROWS
    ends = zip(batch.adapters.tolist(), batch.row_starts[1:].tolist(), strict=True)
    for adapter, chunks in groupby(ends, lambda chunk: chunk[0]):
        *_, (_, stop) = chunks
        tiles += [(adapter, row, min(row + height, stop)) for row in range(start, stop, height) if adapter]
        start = stop
    return np.array(tiles, np.int32)


def _close(pool_close: Callable[[Pointer], None], pool: Pointer, _used_by_threads: object) -> None:
    """It must look nothing up in the library: the garbage collector may call it while cffi holds its lock."""
    pool_close(pool)
