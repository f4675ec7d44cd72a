"""Ends the requests that remain when the gateway's drain has timed out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvbaton.common.errors import stopping


class Shutdown:
    def __init__(self) -> None:
        self._scopes: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """After `interrupt`, the block is cancelled and raises UNAVAILABLE."""
        try:
            async with asyncio.timeout(None) as scope:
                self._scopes.add(scope)
                try:
                    yield
                finally:
                    self._scopes.discard(scope)
        except TimeoutError:
            raise stopping() from None

    def interrupt(self) -> None:
        while self._scopes:
            self._scopes.pop().reschedule(0)
