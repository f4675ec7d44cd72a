"""A rank's side of the disk tier: moves its slice of each block between its pool and a file.

worker/disk_tier.py decides what to move. rank.proto describes the tasks.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing
from hashlib import blake2b
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.cache import KvSlice
from kvbaton.engine.kv.disk_files import CorruptFile, DiskFiles
from kvbaton.kvtransfer.memory import KvMemory, by_token
from kvbaton.kvtransfer.plan import Slots, slot_mapping, split
from kvbaton.kvtransfer.staging import Piece, Staging
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask

T = TypeVar("T")

NUM_READERS = 6  # more than the loads that may run at once, so that a look-up waits for none


class RankDisk:
    def __init__(self, files: DiskFiles, memory: KvMemory, block_size: int) -> None:
        self._files, self._memory, self._block_size = files, memory, block_size
        largest = max(map(self._block_bytes, memory.held.slices))
        if not files.can_hold(largest):
            raise KvbatonError(f"--kv-disk-size is too small for one block of {largest:,} bytes.")
        self._piece_bytes = max(memory.piece_bytes, largest)
        self._staging = Staging(memory, self._piece_bytes, num_buffers=2)
        self._readers, self._writer = ThreadPoolExecutor(NUM_READERS, "disk"), ThreadPoolExecutor(1, "disk")
        self._copied: dict[str, memoryview] = {}  # by the last COPY, for the next WRITE

    async def run(self, task: DiskTask) -> DiskResult:
        """It writes nothing to the pool after it has ended, even if it is cancelled."""
        held, result = self._memory.held.slices[task.part], DiskResult()
        names = [_name(task.key, held, key) for key in task.block_keys]
        try:
            if task.kind == DiskTask.KIND_WRITE:
                files, self._copied = {n: self._copied[n] for n in names if n in self._copied}, {}
                result.bytes = await _run_in(self._writer, self._files.write, files)
            elif not held:  # its pipeline stage has no layer of this part, so it lacks nothing
                result.found[:] = [True] * len(names)
                result.blocks = len(names) if task.kind == DiskTask.KIND_LOAD else 0
            elif task.kind == DiskTask.KIND_FIND:
                result.found[:] = await _run_in(self._readers, lambda: list(map(self._files.has, names)))
            elif task.kind == DiskTask.KIND_LOAD:
                await self._load(names, held, self._slots(task, held), result)
            else:
                await self._copy(names, held, self._slots(task, held))
                result.blocks = len(self._copied)
        except Exception as error:  # whatever it is, the KV can be computed
            result.fault, result.error = "error", repr(error)
        return result

    async def _load(self, names: list[str], held: KvSlice, slots: Slots, result: DiskResult) -> None:
        """Each piece's files are read while the last piece is copied into the pool."""
        reading: asyncio.Future[tuple[memoryview, DiskResult]] | None
        reading = _run_in(self._readers, self._read_piece, names, held)
        while reading:
            data, read = await reading
            start, result.fault, result.error = result.blocks * self._tokens(held), read.fault, read.error
            result.blocks, result.bytes = result.blocks + read.blocks, result.bytes + len(data)
            rest = [] if read.fault else names[result.blocks :]
            reading = _run_in(self._readers, self._read_piece, rest, held) if rest else None
            if data:
                into = slots[start : result.blocks * self._tokens(held)]
                await self._memory.write(into, held, data, self._memory.dtype)

    def _read_piece(self, names: list[str], held: KvSlice) -> tuple[memoryview, DiskResult]:
        """The leading files in the wire layout, as far as the first that cannot be read."""
        parts, result, size = [], DiskResult(), self._block_bytes(held)
        try:
            for name in names[: self._piece_bytes // size]:
                parts.append(by_token(self._files.read(name, size), held, self._tokens(held)))
        except FileNotFoundError as error:
            result.fault, result.error = "missing", str(error)
        except OSError as error:
            result.fault, result.error = "error", str(error)
        except CorruptFile as error:
            result.fault, result.error = "corrupt", str(error)
            # The later ones may be as bad. They will all be computed now, and so be written again.
            self._files.remove(names[len(parts) :])
        result.blocks = len(parts)
        return np.concatenate(parts, 1).ravel().data if parts else memoryview(b""), result

    async def _copy(self, names: list[str], held: KvSlice, slots: Slots) -> None:
        """It skips the blocks that have files, and marks those as just used."""
        self._copied, copies = {}, list[memoryview]()
        is_new = await _run_in(self._writer, lambda: [not self._files.touch(name) for name in names])
        slots = slots[np.repeat(np.array(is_new, bool), self._tokens(held))]
        pieces = split(slots, held.token_bytes(self._memory.dtype), self._piece_bytes, self._tokens(held))
        async with aclosing(self._staging.read(pieces, held)) as staged:
            async for piece in staged:
                copies += await _run_in(self._writer, self._split_into_blocks, piece, held)
        self._copied = dict(zip(compress(names, is_new), copies, strict=True))

    def _split_into_blocks(self, piece: Piece, held: KvSlice) -> list[memoryview]:
        tokens = by_token(piece.data, held, piece.tokens)
        return [block.flatten().data for block in np.split(tokens, piece.tokens // self._tokens(held), 1)]

    def _block_bytes(self, held: KvSlice) -> int:
        return self._tokens(held) * held.token_bytes(self._memory.dtype)

    def _tokens(self, held: KvSlice) -> int:
        """Of a block. A state's rows count as tokens."""
        return held.state_rows or self._block_size

    def _slots(self, task: DiskTask, held: KvSlice) -> Slots:
        count, tokens = len(task.block_keys), self._tokens(held)
        blocks = np.reshape(task.pages, (count, len(task.pages) // max(count, 1)))
        return slot_mapping(blocks.T, tokens, range(count * tokens))


def _name(group_key: bytes, held: KvSlice, block_key: bytes) -> str:
    return blake2b(repr(held).encode() + block_key, digest_size=20, key=group_key).hexdigest()


def _run_in(threads: Executor, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
