"""Saves requests to Redis. Its writes also show whether another router has cancelled or taken over one.

A request's first write claims its id. The later ones go in batches, and no token waits for them.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from kvbaton.common.errors import KvbatonError
from kvbaton.common.store import JournalEntry, RedisStore, WriteResult
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_CANCELLED, REQUEST_STATE_FINISHED, RequestRecord
from kvbaton.router.requests.records import input_record, progress_record, whole_record
from kvbaton.router.requests.request import RouterRequest

FLUSH_SECONDS = 0.25
CLAIM_SECONDS = 0.5  # the longest that a new request waits for a Redis that has just frozen
MAX_UNWRITTEN = 1000  # ended requests that are kept while Redis is unreachable
LARGE_RECORD = 20_000  # tokens and their alternatives
BATCH = 64  # requests in one write. Tokens flow between the writes.
_OWNED_BY_ANOTHER = (WriteResult.SUPERSEDED, WriteResult.OWNED_BY_OTHER_WRITER)


@dataclass(eq=False)
class _Tracked:
    """A request whose end has not been written yet."""

    request: RouterRequest
    writer: str = field(default_factory=lambda: secrets.token_hex(8))
    written_version: tuple[int, int, int] | None = None  # None if Redis lacks the request's input
    claiming: bool = True

    @property
    def version(self) -> tuple[int, int, int]:
        """Changes when the progress record is due to be written again. Each write has the whole record, so a
        large one waits until it has grown by a quarter."""
        request, tokens = self.request, self.request.completion_tokens
        is_large = tokens * (1 + request.sampling.top_logprobs) > LARGE_RECORD
        if is_large and self.written_version and request.running and tokens < 1.25 * self.written_version[1]:
            tokens = self.written_version[1]
        return request.state, tokens, request.crashes.isolated_crashes

    def entry(self) -> JournalEntry:
        request = self.request
        given = None if self.written_version else input_record(request)
        progress = None if self.written_version == self.version else progress_record(request)
        return JournalEntry(request.key, request.epoch, self.writer, given, progress)


class Journal:
    def __init__(self, store: RedisStore | None, ttl: int) -> None:
        self._store, self._ttl = store, ttl
        self._tracked: dict[str, _Tracked] = {}

    @property
    def retention(self) -> str:
        return (
            f"for {self._ttl} s, unless Redis is full or restarts"
            if self._store
            else "only while it runs, without Redis"
        )

    @property
    def enabled(self) -> bool:
        return self._store is not None

    def is_tracking(self, key: str) -> bool:
        return key in self._tracked

    async def claim(self, request: RouterRequest) -> bool:
        """Starts to track a request. False if another router owns its id at this epoch or a higher one.

        If Redis is unreachable, that cannot be known, and the request is served.
        """
        if self._store is None:
            return True
        tracked = self._tracked[request.key] = _Tracked(request)
        try:
            with suppress(KvbatonError, TimeoutError):
                if self._store.reachable:
                    async with asyncio.timeout(CLAIM_SECONDS):
                        return (await self._write(self._store, [tracked]))[0] not in _OWNED_BY_ANOTHER
            return True
        finally:
            tracked.claiming = False

    async def read(self, key: str) -> RequestRecord | None:
        """Raises UNAVAILABLE if this router does not have the request and Redis is unreachable."""
        own = whole_record(self._tracked[key].request) if key in self._tracked else None
        try:
            stored = await self._store.read_journal(key) if self._store else None
        except KvbatonError:
            if own is None:
                raise
            return own
        newer = stored and (not own or stored.epoch > own.epoch or stored.state == REQUEST_STATE_CANCELLED)
        return stored if newer else own

    async def cancel(self, key: str) -> None:
        if (tracked := self._tracked.get(key)) and tracked.request.state != REQUEST_STATE_FINISHED:
            tracked.request.cancel()
            tracked.request.state = REQUEST_STATE_CANCELLED  # even if it had ended by a disconnect
        if self._store:
            try:
                await self._store.cancel(key, self._ttl)
            except KvbatonError:
                if tracked is None:  # otherwise a later flush writes the cancellation
                    raise

    async def count_router_crashes(self, key: str, change: int = 0) -> int:
        """Adds to the count of router_crashes.py, and returns the new one. It is 0 without Redis."""
        with suppress(KvbatonError):
            if self._store:
                return await self._store.count_router_crashes(key, change, self._ttl)
        return 0

    async def run(self) -> None:
        if self._store is None:
            return
        try:
            while True:
                await asyncio.sleep(FLUSH_SECONDS)
                try:
                    await self._flush(self._store)
                except KvbatonError:
                    ended = [key for key, tracked in self._tracked.items() if not tracked.request.running]
                    for key in ended[:-MAX_UNWRITTEN]:
                        del self._tracked[key]
        finally:
            with suppress(KvbatonError):
                if self._store.reachable:
                    await self._flush(self._store)

    async def _flush(self, store: RedisStore) -> None:
        """Includes unchanged requests, which renews their expiry and shows whether Redis still has them."""
        if not store.reachable:
            await store.ping()
        claimed = [tracked for tracked in self._tracked.values() if not tracked.claiming]
        for start in range(0, len(claimed), BATCH):
            await self._write(store, claimed[start : start + BATCH])

    async def _write(self, store: RedisStore, batch: list[_Tracked]) -> list[WriteResult]:
        versions = [tracked.version for tracked in batch]
        results = await store.write_journal([tracked.entry() for tracked in batch], self._ttl)
        for tracked, version, result in zip(batch, versions, results, strict=True):
            request = tracked.request
            tracked.written_version = None if result is WriteResult.INCOMPLETE else version
            if result is WriteResult.CANCELLED:
                request.cancel()
            elif result is WriteResult.SUPERSEDED:
                request.end_as_superseded()
            # After OWNED_BY_OTHER_WRITER the request runs on unsaved. That follows a claim that Redis did not
            # answer, and the other writer is then most likely a dead router that our own caller tried first.
            end_is_written = not request.running and tracked.written_version == tracked.version
            if (end_is_written or result in _OWNED_BY_ANOTHER) and self._tracked.get(request.key) is tracked:
                del self._tracked[request.key]
        return results
