"""Runs one service, such as `kvbaton router`, as a child process.

The child writes its address to a socket once it is ready, and heartbeats after that. If it cannot start, it
writes "!CODE message" instead. common/service.py has the child's side.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.fork_server import ForkedProcess, until_readable
from kvbaton.common.service import READY_FD
from kvbaton.common.watchdog import Watchdog
from kvbaton.launch.child_process import ChildProcess, spawn
from kvbaton.launch.service_forks import ServiceForkServer

START_TIMEOUT_SECONDS = 2 * 3600  # a large model may have to be fetched on several hosts


class ServiceProcess(ChildProcess):
    def __init__(
        self, name: str, process: subprocess.Popen[bytes] | ForkedProcess, reports: socket.socket
    ) -> None:
        super().__init__(name, process)
        self._reports = reports
        self.start_error: KvbatonError | None = None  # the error that it has reported, if any

    @classmethod
    async def fork(cls, name: str, server: ServiceForkServer, command: str, main: Callable[[], None]) -> Self:
        return cls(name, *await server.fork_service(command, main, _inherited_variables()))

    @classmethod
    def spawn(cls, name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Self:
        """Runs `kvbaton ARGUMENTS` in a new interpreter, for variables that are read when Python starts."""
        reports, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working directory off the path, so that the child runs this very install.
            command = [sys.executable, "-P", "-m", "kvbaton", *arguments]
            environment = {**_inherited_variables(), **variables, READY_FD: str(theirs.fileno())}
            return cls(name, spawn(command, environment, [theirs.fileno()]), reports)

    async def address(self, seconds: float = START_TIMEOUT_SECONDS) -> str:
        """Waits until the service is ready. Call it once."""
        try:
            async with asyncio.timeout(seconds):
                reply = (await self._read()).decode(errors="replace")
                if reply.startswith("!"):
                    code, _, message = reply[1:].partition(" ")
                    self.start_error, reply = KvbatonError(message, Code[code]), ""
                    self._reports.close()
        except TimeoutError:
            self.send_signal(signal.SIGKILL)
            raise KvbatonError(f"{self.name} was not ready in {seconds:g} s.", Code.UNAVAILABLE) from None
        if not reply:
            raise KvbatonError(f"Start-up failed: {self.name} {await self.wait()}.", Code.UNAVAILABLE)
        return reply.partition("\n")[0]

    async def wait_for_exit_or_freeze(self, heartbeat_timeout: float) -> str:
        """Waits for the service to end, and returns how it did. Call it once the service is ready.

        A service that sends no heartbeat for `heartbeat_timeout` seconds is killed.
        """
        watchdog = Watchdog(heartbeat_timeout)

        async def listen() -> None:
            while await self._read():
                watchdog.feed()

        async with asyncio.TaskGroup() as tasks:
            waits = [tasks.create_task(each) for each in (watchdog.expired(), listen())]
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for task in waits:
                task.cancel()
        if waits[0] not in done:
            return await self.wait()
        self.send_signal(signal.SIGKILL)
        await self.wait()
        return f"was silent for {heartbeat_timeout:g} s"

    async def _read(self) -> bytes:
        """Returns no bytes once the service has exited."""
        if self._reports.fileno() < 0:
            return b""
        await until_readable(self._reports)
        if not (data := self._reports.recv(4096)):
            self._reports.close()
        return data


def _inherited_variables() -> dict[str, str]:
    """All but those of our settings, which may hold keys that a child and its own children do not need."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == "KVBATON_ROOT" or not name.upper().startswith("KVBATON_")
    }
