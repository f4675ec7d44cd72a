"""Writes requests to Redis in batches, off the token path, and reads them back."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from kvbaton.common.errors import KvbatonError
from kvbaton.common.store import JournalEntry, Store
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_CANCELLED, REQUEST_STATE_DISCONNECTED, RequestRecord
from kvbaton.router.answer import Answer

FLUSH_SECONDS = 0.25
MOST_UNWRITTEN = 1000  # ended requests kept for a Redis that is away


@dataclass
class _Page:
    answer: Answer
    written: tuple[int, int] | None = None  # the state and token count that Redis has
    renew_at: float = 0.0


class Journal:
    def __init__(self, store: Store | None, ttl: int) -> None:
        self._store, self._ttl = store, ttl
        self._pages: dict[str, _Page] = {}

    def open(self, answer: Answer) -> None:
        """Follows an answer until its end has been written."""
        if self._store:
            self._pages[answer.request_id] = _Page(answer)

    async def read(self, request_id: str) -> RequestRecord | None:
        if page := self._pages.get(request_id):
            return page.answer.record()
        return await self._store.read_journal(request_id) if self._store else None

    async def cancel(self, record: RequestRecord) -> None:
        """Marks a request whose caller went away as one that nobody wants."""
        if record.state != REQUEST_STATE_DISCONNECTED:
            return
        if page := self._pages.get(record.request_id):
            page.answer.state = REQUEST_STATE_CANCELLED
        elif self._store:
            progress = RequestRecord(
                state=REQUEST_STATE_CANCELLED, choices=record.choices, cached_tokens=record.cached_tokens
            )
            await self._store.write_journal([JournalEntry(record.request_id, None, progress)], self._ttl)

    async def run(self) -> None:
        if self._store is None:
            return
        try:
            while True:
                await asyncio.sleep(FLUSH_SECONDS)
                try:
                    await self._flush(self._store)
                except KvbatonError:
                    ended = [id for id, page in self._pages.items() if not page.answer.running]
                    for request_id in ended[:-MOST_UNWRITTEN]:
                        del self._pages[request_id]
        finally:
            with suppress(KvbatonError):
                await self._flush(self._store)

    async def _flush(self, store: Store) -> None:
        now = asyncio.get_running_loop().time()
        due = [
            (p, _mark(p.answer))
            for p in self._pages.values()
            if p.written != _mark(p.answer) or p.renew_at < now
        ]
        if not due:
            return
        entries = [
            JournalEntry(
                p.answer.request_id,
                None if p.written else p.answer.request_record(),
                p.answer.progress_record(),
            )
            for p, _ in due
        ]
        lost = set(await store.write_journal(entries, self._ttl))
        for page, mark in due:
            answer = page.answer
            page.written, page.renew_at = None if answer.request_id in lost else mark, now + self._ttl / 2
            if (
                not answer.running
                and page.written == _mark(answer)
                and self._pages.get(answer.request_id) is page
            ):
                del self._pages[answer.request_id]


def _mark(answer: Answer) -> tuple[int, int]:
    return answer.state, answer.completion_tokens
