"""Writes requests to Redis, and learns there of cancellations and takeovers through other routers.

A request's first write claims its id. The later ones go in batches, off the token path.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from kvbaton.common.errors import KvbatonError
from kvbaton.common.store import JournalEntry, RedisStore, WriteResult
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_CANCELLED, REQUEST_STATE_FINISHED, RequestRecord
from kvbaton.router.requests.request import Answer

FLUSH_SECONDS = 0.25
CLAIM_SECONDS = 0.5  # a request waits no longer for a Redis that has just frozen
MOST_UNWRITTEN = 1000  # ended requests kept for a Redis that is away
BATCH = 64  # pages serialized at a time, between which the streams go on
_ANOTHERS = (WriteResult.SUPERSEDED, WriteResult.TIED)


@dataclass(eq=False)
class _Page:
    answer: Answer
    writer: str = field(default_factory=lambda: secrets.token_hex(8))
    written: tuple[int, int] | None = None  # the state and token count that Redis has
    claiming: bool = True

    @property
    def mark(self) -> tuple[int, int]:
        return self.answer.state, self.answer.completion_tokens

    def entry(self) -> JournalEntry:
        a = self.answer
        request = None if self.written else a.request_record()
        progress = None if self.written == self.mark else a.progress_record()
        return JournalEntry(a.key, a.epoch, self.writer, request, progress)


class Journal:
    def __init__(self, store: RedisStore | None, ttl: int) -> None:
        self._store, self._ttl = store, ttl
        self._pages: dict[str, _Page] = {}

    def holds(self, key: str) -> bool:
        return key in self._pages

    async def claim(self, answer: Answer) -> bool:
        """Follows an answer until its end is written. False if its id, at its epoch, is another's.

        With Redis away nobody can say so, and the request is served.
        """
        if self._store is None:
            return True
        page = self._pages[answer.key] = _Page(answer)
        try:
            with suppress(KvbatonError, TimeoutError):
                if self._store.reachable:
                    async with asyncio.timeout(CLAIM_SECONDS):
                        return (await self._write(self._store, [page]))[0] not in _ANOTHERS
            return True
        finally:
            page.claiming = False

    async def read(self, key: str) -> RequestRecord | None:
        """Raises UNAVAILABLE if only Redis could know, and it is away."""
        own = self._pages[key].answer.record() if key in self._pages else None
        try:
            stored = await self._store.read_journal(key) if self._store else None
        except KvbatonError:
            if own is None:
                raise
            return own
        newer = stored and (not own or stored.epoch > own.epoch or stored.state == REQUEST_STATE_CANCELLED)
        return stored if newer else own

    async def cancel(self, key: str) -> None:
        if (page := self._pages.get(key)) and page.answer.state != REQUEST_STATE_FINISHED:
            page.answer.cancel()
            page.answer.state = REQUEST_STATE_CANCELLED  # also if its caller had already left
        if self._store:
            try:
                await self._store.cancel(key, self._ttl)
            except KvbatonError:
                if page is None:  # else the next flush says so
                    raise

    async def run(self) -> None:
        if self._store is None:
            return
        try:
            while True:
                await asyncio.sleep(FLUSH_SECONDS)
                try:
                    await self._flush(self._store)
                except KvbatonError:
                    ended = [key for key, page in self._pages.items() if not page.answer.running]
                    for key in ended[:-MOST_UNWRITTEN]:
                        del self._pages[key]
        finally:
            with suppress(KvbatonError):
                if self._store.reachable:
                    await self._flush(self._store)

    async def _flush(self, store: RedisStore) -> None:
        """Unchanged pages too: that renews them, and shows whether Redis still has them."""
        if not store.reachable:
            await store.ping()
        pages = [page for page in self._pages.values() if not page.claiming]
        for start in range(0, len(pages), BATCH):
            await self._write(store, pages[start : start + BATCH])

    async def _write(self, store: RedisStore, pages: list[_Page]) -> list[WriteResult]:
        marks = [page.mark for page in pages]
        verdicts = await store.write_journal([page.entry() for page in pages], self._ttl)
        for page, mark, verdict in zip(pages, marks, verdicts, strict=True):
            answer = page.answer
            page.written = None if verdict is WriteResult.INCOMPLETE else mark
            if verdict is WriteResult.CANCELLED:
                answer.cancel()
            elif verdict is WriteResult.SUPERSEDED:
                answer.supersede()
            # A tie after a claim that went unanswered is most likely with our own caller's dead attempt.
            done = verdict in _ANOTHERS or (not answer.running and page.written == page.mark)
            if done and self._pages.get(answer.key) is page:
                del self._pages[answer.key]
        return verdicts
