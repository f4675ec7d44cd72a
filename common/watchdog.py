"""Limits on waits. A frozen peer is told from a busy one by signs of life, which wait for no step."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

HEARTBEAT_SECONDS = 0.5
_TICK = 0.1


async def within(seconds: float, wait: Awaitable[T]) -> T:
    """asyncio.wait_for, which before Python 3.12 loses a cancellation that comes with the result."""
    async with asyncio.timeout(seconds):
        return await wait


class Watchdog:
    """Silence is counted in ticks of our own loop, so that a process which was itself stopped or
    starved does not wake up and blame its peers."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._silent_ticks = 0

    def feed(self) -> None:
        self._silent_ticks = 0

    async def expired(self) -> None:
        while self._silent_ticks * _TICK < self.seconds:
            await asyncio.sleep(_TICK)
            self._silent_ticks += 1
