"""Tells a frozen peer from a busy one. Signs of life come however long a peer's steps take."""

import asyncio

HEARTBEAT_SECONDS = 0.5
_TICK = 0.1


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
