"""A group's side of the disk tier: what its ranks write to disk, and what they read back.

A block that enters the prefix cache is written soon after, unless a sliding window has passed it long before
the end of its prompt. Of an answer's snapshots, only the last are. No block is held for that, so the
scheduler never waits for the disk: a block that is evicted before it has been copied is simply not written.
"""

import asyncio
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from itertools import chain, compress, islice

from kvbaton.common.block_hash import block_keys, resumable_blocks
from kvbaton.common.model.cache import Part
from kvbaton.common.service import log
from kvbaton.common.version import VERSION
from kvbaton.common.watchdog import within
from kvbaton.engine.core.kv_sources import FromDisk, Received
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.kv.block_pool import Block
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask
from kvbaton.protos.v1.types_pb2 import GroupInfo

FORMAT = 2  # of the files and their names
WRITE_DELAY_SECONDS = 0.5  # so that the blocks of many steps are written together
WRITE_TOKENS = 512  # at a time
FIND_SECONDS = 1.0
LOAD_SECONDS = 0.05  # that a load may lose, since it leaves the device to other requests
MAX_LOST_SECONDS = 0.5
PAUSE_SECONDS = 30  # for which a slow disk is not read, and a kind of fault is not logged again
FLUSH_SECONDS = 5  # that a draining group waits for its last writes


def disk_key(info: GroupInfo, salt: str | None) -> bytes:
    """A digest of all that decides the bits of a block. Its hash covers the tokens and the adapter."""
    sharding = info.tp, info.expert_parallel
    layout = info.dtype, info.kv_dtype, sharding, info.block_size, info.device, info.kernels, salt
    return blake2b(repr((FORMAT, VERSION, sorted(info.fingerprint.items()), layout)).encode()).digest()


class DiskTier:
    def __init__(self, engine: Engine, key: bytes) -> None:
        self._engine, self._kv, self._key = engine, engine.scheduler.kv, key
        # Keys in the pool, in order: those that are new there, and those that have been reused.
        self._new, self._reused = dict[bytes, Part](), dict[bytes, Part]()
        self._kv.on_cached = partial(self._queue, self._new)
        self._has_work, self._is_idle = asyncio.Event(), asyncio.Event()
        self._look_ups: set[asyncio.Task[None]] = set()
        self._paused_until, self._lost_seconds = -math.inf, 0.0
        self._last_logged: dict[str, float] = {}

    # Reading

    @property
    def is_readable(self) -> bool:
        return self._engine.clock() >= self._paused_until

    def look_up(self, sequence: Sequence) -> FromDisk | None:
        """Call before a sequence that is to be computed here goes to the scheduler.

        What the pool has now is taken to be on disk too, since it may be evicted while the sequence waits.
        """
        if not (self.is_readable and sequence.may_use_cache):
            return None
        cached, size = self._kv.num_cached(sequence), self._kv.block_size
        hashes = sequence.block_hashes[: (len(sequence.tokens) - 1) // size]
        source = FromDisk(cached, is_pending=cached < len(hashes) * size)
        if source.is_pending:
            self._look_ups.add(task := asyncio.create_task(self._find(source, hashes)))
            task.add_done_callback(self._look_ups.discard)
        return source

    def observe_load(self, seconds: float, saved_seconds: float) -> None:
        """Pauses reads if recent loads have together taken longer than computing would have."""
        self._lost_seconds = max(self._lost_seconds + seconds - saved_seconds - LOAD_SECONDS, 0)
        if self._lost_seconds > MAX_LOST_SECONDS:
            self._pause_reads(f"loads took {self._lost_seconds:.1f} s longer than computing")

    async def load(self, s: Sequence, num_tokens: int) -> Received | None:
        """As `KvReceiver.pull`. Without a state to load, it keeps the blocks before a bad one."""
        if (starts := self._kv.reserve(s, num_tokens)) is None:
            return None
        size, num_bytes = self._kv.block_size, 0
        hashes = s.block_hashes[: num_tokens // size]
        present = set(chain(*self._keys_needed(hashes, s.num_computed).values()))
        loads: list[tuple[Part, list[Block]]] = [
            (part, [held[number] for number in range(start // size, len(hashes))])
            for part, start, held in zip(self._kv.spec.parts, starts, s.tables.blocks, strict=True)
        ]
        if self._kv.spec.state and s.tables.state:
            loads.append((self._kv.spec.state, [s.tables.state.own]))
        for part, blocks in loads:
            keys = list(block_keys(part, hashes[len(hashes) - len(blocks) :]))
            results = await self._run(DiskTask.KIND_LOAD, part, keys, blocks)
            present.update(keys[: min(result.blocks for result in results)])
            num_bytes += sum(result.bytes for result in results)
        stop = size * resumable_blocks(self._kv.spec, hashes, present, size)
        return Received(starts, stop, num_bytes) if stop > s.num_computed else None

    async def _find(self, source: FromDisk, hashes: list[bytes]) -> None:
        size, present = self._kv.block_size, set(chain(*self._keys_needed(hashes, source.tokens).values()))
        try:
            async with asyncio.timeout(FIND_SECONDS):
                for part in self._kv.spec.all_parts:
                    keys = list(block_keys(part, hashes[source.tokens // size :]))
                    by_rank = (result.found for result in await self._run(DiskTask.KIND_FIND, part, keys))
                    present.update(compress(keys, map(all, zip(*by_rank, strict=False))))
            source.tokens = size * resumable_blocks(self._kv.spec, hashes, present, size)
        except TimeoutError:
            self._pause_reads(f"a look-up took over {FIND_SECONDS:g} s")
        finally:
            source.is_pending = False
            self._engine.wake()

    def _keys_needed(self, hashes: list[bytes], position: int) -> dict[Part, Iterable[bytes]]:
        """Of the full blocks that a sequence needs to go on from there."""
        size = self._kv.block_size
        return {
            part: block_keys(part, hashes[part.first_block(position, size) : position // size])
            for part in self._kv.spec.all_parts
        }

    def _pause_reads(self, cause: str) -> None:
        self._paused_until, self._lost_seconds = self._engine.clock() + PAUSE_SECONDS, 0
        self._count_fault("slow", f"{cause}, so it is not read for {PAUSE_SECONDS} s")

    # Writing

    def on_cache_changes(self, changes: Mapping[bytes, bool]) -> None:
        for key in (key for key, is_cached in changes.items() if not is_cached):
            self._reused.pop(key, None)
            if self._new.pop(key, None):
                self._engine.metrics.disk_skipped.inc()

    def on_pool_hit(self, sequence: Sequence, num_tokens: int) -> None:
        """Their files count as used too, or the most popular prefixes would be the first to be evicted."""
        for part, keys in self._keys_needed(sequence.block_hashes, num_tokens).items():
            self._queue(self._reused, part, keys)

    async def write_behind(self) -> None:
        # The folder may hold more than its bound now allows.
        await self._run(DiskTask.KIND_WRITE, self._kv.spec.parts[0], [])
        while True:
            self._has_work.clear()
            while queue := self._new or self._reused:
                await self._write_oldest(queue)
            self._is_idle.set()
            await self._has_work.wait()
            await asyncio.sleep(WRITE_DELAY_SECONDS)

    async def flush(self) -> None:
        with suppress(TimeoutError):
            await within(FLUSH_SECONDS, self._is_idle.wait())

    def _queue(self, queue: dict[bytes, Part], part: Part, keys: Iterable[bytes]) -> None:
        """A pool that holds less precise KV than its dtype writes nothing, since the key would be untrue."""
        for key in () if self._engine.load_meter.rounded_kv_dtype else keys:
            queue[key] = part
            self._is_idle.clear()
            self._has_work.set()

    async def _write_oldest(self, queue: dict[bytes, Part]) -> None:
        pool, metrics, part = self._kv.pool, self._engine.metrics, next(iter(queue.values()))
        most = max(WRITE_TOKENS // self._kv.block_size * self._kv.spec.pages_per_block // part.pages, 1)
        oldest = list(islice((key for key in islice(queue, 2 * WRITE_TOKENS) if queue[key] is part), most))
        for key in oldest:
            del queue[key]
        blocks = {key: pool.cached[key] for key in oldest if key in pool.cached}
        versions = {key: pool.version(block) for key, block in blocks.items()}
        if any(
            result.blocks for result in await self._run(DiskTask.KIND_COPY, part, blocks, blocks.values())
        ):
            # A step may have overwritten an evicted block while it was being copied.
            intact = [key for key, block in blocks.items() if pool.version(block) == versions[key]]
            metrics.disk_skipped.inc(len(oldest) - len(intact))
            written = await self._run(DiskTask.KIND_WRITE, part, intact)
            metrics.disk_written_bytes.inc(sum(result.bytes for result in written))

    async def _run(
        self,
        kind: DiskTask.Kind.ValueType,
        part: Part,
        keys: Iterable[bytes],
        blocks: Iterable[Block] = (),
    ) -> list[DiskResult]:
        task = DiskTask(kind=kind, key=self._key, part=part.index, block_keys=keys, pages=chain(*blocks))
        results = await self._engine.ranks.use_disk(task)
        for fault, error in {result.fault: result.error for result in results if result.fault}.items():
            self._count_fault(fault, error)
        return results

    def _count_fault(self, fault: str, cause: str) -> None:
        self._engine.metrics.disk_faults.labels(fault).inc()
        if (now := self._engine.clock()) > self._last_logged.get(fault, -math.inf) + PAUSE_SECONDS:
            self._last_logged[fault] = now
            log.warning("--kv-disk: %s", cause)
