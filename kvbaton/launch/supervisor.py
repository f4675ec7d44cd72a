"""Starts again whatever ends, more slowly each time that it ends soon."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import Settings
from kvbaton.launch.services import Service

STEADY_SECONDS = 5  # a process that has served this long was no failed start
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 16.0
FROZEN_AFTER = 5  # liveness timeouts. Its peers have long done without it, so there is no hurry to kill it.


def next_pause(last: float, served: float) -> float:
    return FIRST_PAUSE if served >= STEADY_SECONDS else min(max(2 * last, FIRST_PAUSE), LONGEST_PAUSE)


async def keep_alive(
    name: str, ended: Callable[[], Awaitable[str]], restart: Callable[[], Awaitable[object]]
) -> None:
    """Call once it runs."""
    pause = 0.0
    while True:
        ready_at = time.monotonic()
        news, served = f"{name} {await ended()}.", time.monotonic() - ready_at
        while True:
            pause = next_pause(pause, served)
            log.warning("%s Starting it again in %g s.", news, pause)
            await asyncio.sleep(pause)
            try:
                await restart()
                break
            except KvbatonError as error:
                news, served = error.message, 0


class Supervised:
    """One of a mesh's services, through all its restarts."""

    def __init__(self, name: str, command: str, settings: Settings) -> None:
        self.name, self.command, self._settings = name, command, settings
        self.process = Service(name, command, settings)
        self.down = False  # from an end until it is ready again
        self._restart_limit = 0.0  # seconds, by how long the first start took

    async def address(self) -> str:
        """Waits for the first start. Later ones take the same port, so that its peers find it again."""
        started, address = time.monotonic(), await self.process.address()
        self._restart_limit = 60 + 5 * (time.monotonic() - started)
        self.amend(**{"port" if self.command == "gateway" else "grpc_port": int(address.rpartition(":")[2])})
        return address

    def amend(self, **settings: object) -> None:
        """For its later starts."""
        self._settings = self._settings.model_copy(update=settings)

    async def run(self, silence: float) -> None:
        async def ended() -> str:
            how = await self.process.ended_or_frozen(silence)
            self.down = True
            return how

        await keep_alive(self.name, ended, self._restart)

    async def _restart(self) -> None:
        self.process = Service(self.name, self.command, self._settings)
        await self.process.address(self._restart_limit)
        self.down = False
