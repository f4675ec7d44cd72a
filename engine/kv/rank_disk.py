"""A rank's side of the disk tier: moves its slice of each block between its pool and a file.

worker/disk_tier.py decides what to move. rank.proto describes the tasks.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import aclosing
from hashlib import blake2b
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.kv.disk_files import CorruptFile, DiskFiles
from kvbaton.kvtransfer.memory import KvMemory, by_token, token_bytes
from kvbaton.kvtransfer.plan import Slots, slot_mapping, split
from kvbaton.kvtransfer.staging import Piece, Staging
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask

T = TypeVar("T")

NUM_READERS = 6  # more than the loads that may run at once, so that a look-up waits for none


class RankDisk:
    def __init__(self, files: DiskFiles, memory: KvMemory, block_size: int) -> None:
        self._files, self._memory, self._block_size = files, memory, block_size
        self._token_bytes = token_bytes(memory.kv_slice, memory.head_size, memory.dtype)
        self._block_bytes = block_size * self._token_bytes
        if not files.can_hold(self._block_bytes):
            raise KvbatonError(f"--kv-disk-size is too small for one block of {self._block_bytes:,} bytes.")
        self._piece_bytes = max(memory.piece_bytes, self._block_bytes)
        self._staging = Staging(memory, self._piece_bytes, num_buffers=2)
        self._readers, self._writer = ThreadPoolExecutor(NUM_READERS, "disk"), ThreadPoolExecutor(1, "disk")
        self._copied: dict[str, memoryview] = {}  # by the last COPY, for the next WRITE

    async def run(self, task: DiskTask) -> DiskResult:
        """It writes nothing to the pool after it has ended, even if it is cancelled."""
        names, result = [self._name(task.key, block_hash) for block_hash in task.hashes], DiskResult()
        try:
            if task.kind == DiskTask.KIND_FIND:
                result.blocks = await _run_in(self._readers, self._count_leading, names)
            elif task.kind == DiskTask.KIND_LOAD:
                await self._load(names, task.blocks, result)
            elif task.kind == DiskTask.KIND_COPY:
                await self._copy(names, task.blocks)
                result.blocks = len(self._copied)
            else:
                files, self._copied = {n: self._copied[n] for n in names if n in self._copied}, {}
                result.bytes = await _run_in(self._writer, self._files.write, files)
        except Exception as error:  # whatever it is, the KV can be computed
            result.fault, result.error = "error", repr(error)
        return result

    def _name(self, key: bytes, block_hash: bytes) -> str:
        layers, heads = self._memory.kv_slice.layers, self._memory.kv_slice.heads
        return blake2b(f"{layers} {heads}".encode() + block_hash, digest_size=20, key=key).hexdigest()

    def _count_leading(self, names: list[str]) -> int:
        return len(list(takewhile(self._files.has, names)))

    async def _load(self, names: list[str], blocks: Sequence[int], result: DiskResult) -> None:
        """Each piece's files are read while the last piece is copied into the pool."""
        memory, step, slots = self._memory, self._piece_bytes // self._block_bytes, self._slots(blocks)
        reading: asyncio.Future[tuple[memoryview, DiskResult]] | None
        reading = _run_in(self._readers, self._read_piece, names, step)
        while reading:
            data, read = await reading
            start, result.fault, result.error = result.blocks * self._block_size, read.fault, read.error
            result.blocks, result.bytes = result.blocks + read.blocks, result.bytes + len(data)
            rest = [] if read.fault else names[result.blocks :]
            reading = _run_in(self._readers, self._read_piece, rest, step) if rest else None
            if data:
                into = slots[start : result.blocks * self._block_size]
                await memory.write(into, memory.kv_slice, data, memory.dtype)

    def _read_piece(self, names: list[str], most: int) -> tuple[memoryview, DiskResult]:
        """The leading files in the wire layout, as far as the first that cannot be read."""
        parts, result = [], DiskResult()
        try:
            for name in names[:most]:
                data = self._files.read(name, self._block_bytes)
                parts.append(by_token(data, self._memory.kv_slice, self._block_size))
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

    async def _copy(self, names: list[str], blocks: Sequence[int]) -> None:
        """It skips the blocks that have files, and marks those as just used."""
        self._copied = {}
        exists = await _run_in(self._writer, lambda: list(map(self._files.touch, names)))
        missing = {name: block for name, block, found in zip(names, blocks, exists, strict=True) if not found}
        slots, copies = self._slots(list(missing.values())), list[memoryview]()
        pieces = split(slots, self._token_bytes, self._piece_bytes, self._block_size)
        async with aclosing(self._staging.read(pieces, self._memory.kv_slice)) as staged:
            async for piece in staged:
                copies += await _run_in(self._writer, self._split_into_blocks, piece)
        self._copied = dict(zip(missing, copies, strict=True))

    def _split_into_blocks(self, piece: Piece) -> list[memoryview]:
        tokens = by_token(piece.data, self._memory.kv_slice, piece.tokens)
        return [block.flatten().data for block in np.split(tokens, piece.tokens // self._block_size, 1)]

    def _slots(self, blocks: Sequence[int]) -> Slots:
        return slot_mapping(blocks, self._block_size, range(len(blocks) * self._block_size))


def _run_in(threads: Executor, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
