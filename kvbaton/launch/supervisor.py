"""Restarts a process whenever it exits, with exponential backoff if it keeps exiting soon after it starts."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import Settings
from kvbaton.launch.service_forks import ServiceForkServer
from kvbaton.launch.service_process import ServiceProcess
from kvbaton.launch.services import SERVICES

STABLE_SECONDS = 5  # a process that has been up this long resets the backoff
MIN_BACKOFF, MAX_BACKOFF = 0.25, 16.0  # seconds
# A service is killed after this many liveness timeouts without a heartbeat. Its peers stop using it after
# one, so there is no hurry.
FROZEN_AFTER_TIMEOUTS = 5


def next_backoff(last: float, uptime: float) -> float:
    return MIN_BACKOFF if uptime >= STABLE_SECONDS else min(max(2 * last, MIN_BACKOFF), MAX_BACKOFF)


async def restart_forever(
    name: str, wait_for_exit: Callable[[], Awaitable[str]], restart: Callable[[], Awaitable[object]]
) -> None:
    """Call it once the process is running."""
    backoff = 0.0
    while True:
        ready_at = time.monotonic()
        reason, uptime = f"{name} {await wait_for_exit()}.", time.monotonic() - ready_at
        while True:
            backoff = next_backoff(backoff, uptime)
            log.warning("%s Starting it again in %g s.", reason, backoff)
            await asyncio.sleep(backoff)
            try:
                await restart()
                break
            except KvbatonError as error:
                reason, uptime = error.message, 0


class SupervisedService:
    """One of a mesh's services, which is restarted whenever it exits or freezes."""

    process: ServiceProcess

    def __init__(self, name: str, command: str, settings: Settings, fork_server: ServiceForkServer) -> None:
        self.name, self.command, self.settings = name, command, settings
        self._fork_server = fork_server
        self.down = False  # True from an exit until the restarted process is ready
        self._restart_timeout = 0.0  # seconds; derived from how long the first start took

    async def start(self) -> Self:
        """Forks its process. The settings go to it as they are, and not as flags or variables."""
        main = partial(SERVICES[self.command], self.settings)
        self.process = await ServiceProcess.fork(self.name, self._fork_server, self.command, main)
        return self

    async def address(self) -> str:
        """Waits for the first start. Restarts use the same port, so that its peers find it again."""
        started, address = time.monotonic(), await self.process.address()
        self._restart_timeout = 60 + 5 * (time.monotonic() - started)
        port_setting = "port" if self.command == "gateway" else "grpc_port"
        self.update_settings(**{port_setting: int(address.rpartition(":")[2])})
        return address

    def update_settings(self, **settings: object) -> None:
        """The new values take effect at the next restart."""
        self.settings = self.settings.model_copy(update=settings)

    async def run(self, heartbeat_timeout: float) -> None:
        async def wait_for_exit() -> str:
            how = await self.process.wait_for_exit_or_freeze(heartbeat_timeout)
            self.down = True
            return how

        await restart_forever(self.name, wait_for_exit, self._restart)

    async def _restart(self) -> None:
        await self.start()
        await self.process.address(self._restart_timeout)
        self.down = False
