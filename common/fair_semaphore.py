"""A semaphore whose waiters take turns by tenant."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairSemaphore:
    """A free place goes to the tenant that holds the fewest, and of those to the one served longest ago."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def hold(self, tenant: str) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        self._grant()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._held[tenant] -= 1
                self._grant()

    def _grant(self) -> None:
        while self._waiting and self._held.total() < self._size:
            tenant = min(self._waiting, key=self._held.__getitem__)
            turns = self._waiting.pop(tenant)
            if not (turn := turns.popleft()).cancelled():
                self._held[tenant] += 1
                turn.set_result(None)
            if turns:
                self._waiting[tenant] = turns
