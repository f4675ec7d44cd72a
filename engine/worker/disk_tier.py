"""A group's side of the disk tier: what its ranks write to disk, and what they read back.

Every block that enters the prefix cache is written soon after. No block is held for that, so the scheduler
never waits for the disk: a block that is evicted before it has been copied is simply not written.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import islice

from kvbaton.common.service import log
from kvbaton.common.version import VERSION
from kvbaton.common.watchdog import within
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.kv_receiver import PullResult
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask
from kvbaton.protos.v1.types_pb2 import GroupInfo

FORMAT = 1  # of the files and their names
WRITE_DELAY_SECONDS = 0.5  # so that the blocks of many steps are written together
WRITE_TOKENS = 512  # at a time
FIND_SECONDS = 1.0
LOAD_SECONDS = 0.05  # that a load may lose, since it leaves the device to other requests
MAX_LOST_SECONDS = 0.5
PAUSE_SECONDS = 30  # for which a slow disk is not read, and a kind of fault is not logged again
FLUSH_SECONDS = 5  # that a draining group waits for its last writes


def disk_key(info: GroupInfo, salt: str | None) -> bytes:
    """A digest of all that decides the bits of a block. Its hash covers the tokens and the adapter."""
    layout = info.dtype, info.kv_dtype, info.tp, info.block_size, info.device, info.kernels, salt
    return blake2b(repr((FORMAT, VERSION, sorted(info.fingerprint.items()), layout)).encode()).digest()


class DiskTier:
    def __init__(self, engine: Engine, key: bytes) -> None:
        self._engine, self._kv, self._key = engine, engine.scheduler.kv, key
        # Hashes in the pool, in order: those that are new there, and those that have been reused.
        self._new, self._reused = dict[bytes, None](), dict[bytes, None]()
        self._has_work, self._is_idle = asyncio.Event(), asyncio.Event()
        self._look_ups: set[asyncio.Task[None]] = set()
        self._paused_until, self._lost_seconds = -math.inf, 0.0
        self._last_logged: dict[str, float] = {}

    # Reading

    @property
    def is_readable(self) -> bool:
        return self._engine.clock() >= self._paused_until

    def look_up(self, sequence: Sequence) -> None:
        """Call before a sequence that is to be computed here goes to the scheduler.

        What the pool has now is taken to be on disk too, since it may be evicted while the sequence waits.
        """
        if not (self.is_readable and sequence.may_use_cache):
            return
        request, size = sequence.request, self._kv.block_size
        request.num_disk_tokens = self._kv.num_cached(sequence)
        if hashes := sequence.block_hashes[
            request.num_disk_tokens // size : (len(sequence.tokens) - 1) // size
        ]:
            request.awaits_disk_look_up = True
            self._look_ups.add(task := asyncio.create_task(self._find(request, hashes)))
            task.add_done_callback(self._look_ups.discard)

    def observe_load(self, seconds: float, saved_seconds: float) -> None:
        """Pauses reads if recent loads have together taken longer than computing would have."""
        self._lost_seconds = max(self._lost_seconds + seconds - saved_seconds - LOAD_SECONDS, 0)
        if self._lost_seconds > MAX_LOST_SECONDS:
            self._pause_reads(f"loads took {self._lost_seconds:.1f} s longer than computing")

    def start_load(self, s: Sequence, on_end: Callable[[PullResult], None]) -> Callable[[], object]:
        """As `KvReceiver.start`. It keeps the blocks before a missing or corrupt one."""
        size = self._kv.block_size
        wanted = slice(s.num_computed // size, s.request.num_disk_tokens // size)

        def finish(_: object) -> None:
            results = [DiskResult()] if load.cancelled() else load.result()
            loaded = min(result.blocks for result in results)
            num_tokens = (wanted.start + loaded) * size if loaded else 0
            on_end(PullResult(num_tokens, sum(result.bytes for result in results)))

        load = asyncio.create_task(self._run(DiskTask.KIND_LOAD, s.block_hashes[wanted], s.blocks[wanted]))
        load.add_done_callback(finish)
        return lambda: load.cancelling() or load.cancel()

    async def _find(self, request: EngineRequest, hashes: list[bytes]) -> None:
        try:
            results = await within(FIND_SECONDS, self._run(DiskTask.KIND_FIND, hashes))
            request.num_disk_tokens += self._kv.block_size * min(result.blocks for result in results)
        except TimeoutError:
            self._pause_reads(f"a look-up took over {FIND_SECONDS:g} s")
        finally:
            request.awaits_disk_look_up = False
            self._engine.wake()

    def _pause_reads(self, cause: str) -> None:
        self._paused_until, self._lost_seconds = self._engine.clock() + PAUSE_SECONDS, 0
        self._count_fault("slow", f"{cause}, so it is not read for {PAUSE_SECONDS} s")

    # Writing

    def on_cache_changes(self, changes: Mapping[bytes, bool]) -> None:
        for block_hash, is_cached in changes.items():
            if is_cached:
                self._queue(block_hash, self._new)
            else:
                self._reused.pop(block_hash, None)
                if block_hash in self._new:
                    del self._new[block_hash]
                    self._engine.metrics.disk_skipped.inc()

    def on_pool_hit(self, hashes: list[bytes]) -> None:
        """Their files count as used too, or the most popular prefixes would be the first to be evicted."""
        for block_hash in hashes:
            self._queue(block_hash, self._reused)

    async def write_behind(self) -> None:
        await self._run(DiskTask.KIND_WRITE, [])  # the folder may hold more than its bound now allows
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

    def _queue(self, block_hash: bytes, queue: dict[bytes, None]) -> None:
        """A pool that holds less precise KV than its dtype writes nothing, since the key would be untrue."""
        if not self._engine.load_meter.rounded_kv_dtype:
            queue[block_hash] = None
            self._is_idle.clear()
            self._has_work.set()

    async def _write_oldest(self, queue: dict[bytes, None]) -> None:
        pool, metrics = self._kv.pool, self._engine.metrics
        oldest = list(islice(queue, max(WRITE_TOKENS // self._kv.block_size, 1)))
        for block_hash in oldest:
            del queue[block_hash]
        blocks = {block_hash: pool.cached[block_hash] for block_hash in oldest if block_hash in pool.cached}
        evictions = {block: pool.num_evictions[block] for block in blocks.values()}
        if any(result.blocks for result in await self._run(DiskTask.KIND_COPY, blocks, blocks.values())):
            # A step may have overwritten an evicted block while it was being copied.
            intact = [each for each, block in blocks.items() if pool.num_evictions[block] == evictions[block]]
            metrics.disk_skipped.inc(len(oldest) - len(intact))
            metrics.disk_written_bytes.inc(sum(r.bytes for r in await self._run(DiskTask.KIND_WRITE, intact)))

    async def _run(
        self, kind: DiskTask.Kind.ValueType, hashes: Iterable[bytes], blocks: Iterable[int] = ()
    ) -> list[DiskResult]:
        task = DiskTask(kind=kind, key=self._key, hashes=list(hashes), blocks=list(blocks))
        results = await self._engine.ranks.use_disk(task)
        for fault, error in {result.fault: result.error for result in results if result.fault}.items():
            self._count_fault(fault, error)
        return results

    def _count_fault(self, fault: str, cause: str) -> None:
        self._engine.metrics.disk_faults.labels(fault).inc()
        if (now := self._engine.clock()) > self._last_logged.get(fault, -math.inf) + PAUSE_SECONDS:
            self._last_logged[fault] = now
            log.warning("--kv-disk: %s", cause)
