"""Limits on the requests that wait in the router: for their first token, or for a thread to tokenize on."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.router.workers.pool import WorkerPool

T = TypeVar("T")
SMALL_BYTES, LARGE_BYTES = 2 << 10, 128 << 10
MAX_LARGE_WAITING = 16  # each may hold 32 MiB
RESUME_ALLOWANCE = 4  # times the queue's size, so that there is room for the requests of a dead router


class QueueLimit:
    """Counts the requests that have not sent a token yet. The actual waiting happens in the groups."""

    def __init__(self, size_per_group: int, decode_pool: WorkerPool) -> None:
        self._size_per_group, self._decode_pool = size_per_group, decode_pool
        self._entries: set[object] = set()

    def __len__(self) -> int:
        return len(self._entries)

    @contextmanager
    def enter(self, resuming: bool = False) -> Iterator[Callable[[], None]]:
        """Raises if the queue is full. Yields a function that leaves the queue early."""
        self._entries.add(entry := object())
        try:
            self.check_size(RESUME_ALLOWANCE if resuming else 1)
            yield lambda: self._entries.discard(entry)
        finally:
            self._entries.discard(entry)

    def check_size(self, allowance: int = 1) -> None:
        if len(self) > allowance * self._size_per_group * max(len(self._decode_pool.ready), 1):
            raise KvbatonError("The queue is full. Try again shortly.", Code.RESOURCE_EXHAUSTED)


class TokenizerThreads:
    """Runs the work on a large request off the event loop, so that it pauses no other request's answer.

    The largest have a thread of their own, and so delay only each other.
    """

    def __init__(self) -> None:
        self._medium, self._large = asyncio.Semaphore(2), asyncio.Semaphore(1)
        self._large_waiting = 0

    async def run(self, request_bytes: int, work: Callable[[], T]) -> T:
        if request_bytes <= SMALL_BYTES:
            return work()
        large = request_bytes > LARGE_BYTES
        if large and self._large_waiting >= MAX_LARGE_WAITING:
            message = "Too many huge prompts are waiting. Try again shortly."
            raise KvbatonError(message, Code.RESOURCE_EXHAUSTED)
        self._large_waiting += large
        try:
            # Not the executor's own queue, which would keep the prompt of a caller that has left.
            await (threads := self._large if large else self._medium).acquire()
            running = asyncio.get_running_loop().run_in_executor(None, work)
            running.add_done_callback(lambda _: threads.release())
            return await asyncio.shield(running)
        finally:
            self._large_waiting -= large
