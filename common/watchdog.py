"""Timeouts, and detection of frozen peers.

A busy peer still sends heartbeats, because they do not wait for a step to end. A frozen peer sends none.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

HEARTBEAT_SECONDS = 0.5
_TICK = 0.1


async def within(seconds: float, wait: Awaitable[T]) -> T:
    """Replaces asyncio.wait_for, which before Python 3.12 can lose a cancellation that races the result."""
    async with asyncio.timeout(seconds):
        return await wait


class Watchdog:
    """Expires when `feed` has not been called for `seconds`.

    It counts ticks of this process's event loop instead of reading a clock. So a process that was itself
    stopped or starved of CPU does not conclude on waking that its peers are frozen.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._silent_ticks = 0

    def feed(self) -> None:
        self._silent_ticks = 0

    async def expired(self) -> None:
        while self._silent_ticks * _TICK < self.seconds:
            await asyncio.sleep(_TICK)
            self._silent_ticks += 1
