"""Ends a router's streaming calls when it is stopped, so that no caller takes its exit for a crash."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvbaton.common import rpc

LAST_WRITE_SECONDS = 1


class OpenStreams:
    def __init__(self) -> None:
        self._scopes: dict[asyncio.Timeout, asyncio.Task[object]] = {}
        self._stopped = False

    @asynccontextmanager
    async def track(self, context: rpc.Context) -> AsyncIterator[None]:
        """Wraps the whole of a call. `stop` interrupts it."""
        task, scope = asyncio.current_task(), asyncio.timeout(0 if self._stopped else None)
        assert task
        try:
            async with scope:
                self._scopes[scope] = task
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            await rpc.abort_as_stopped(context)
        finally:
            del self._scopes[scope]

    async def stop(self) -> None:
        self._stopped = True
        for scope in self._scopes:
            if not scope.expired():
                scope.reschedule(0)
        if self._scopes:
            await asyncio.wait(self._scopes.values(), timeout=LAST_WRITE_SECONDS)
