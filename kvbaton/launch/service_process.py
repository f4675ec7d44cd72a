"""Runs one service, such as `kvbaton router`, as a child process.

The child writes its address to a pipe once it is ready, and heartbeats after that. If it cannot start, it
writes "!CODE message" instead. common/service.py has the child's side.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import READY_FD
from kvbaton.common.settings import Settings
from kvbaton.common.watchdog import Watchdog
from kvbaton.launch.child_process import ChildProcess, spawn
from kvbaton.launch.fork_server import ServiceForkServer

START_TIMEOUT_SECONDS = 2 * 3600  # a large model may have to be fetched on several hosts


class ServiceProcess(ChildProcess):
    def __init__(
        self,
        name: str,
        command: str,
        settings: Settings,
        fork_server: ServiceForkServer | None = None,
        variables: Mapping[str, str] = {},
    ) -> None:
        read_end, write_end = os.pipe()
        # Settings go in the environment, since other users can read a command line and a URL may hold a
        # password.
        environment = {
            k: v for k, v in os.environ.items() if k == "KVBATON_ROOT" or not k.upper().startswith("KVBATON_")
        }
        environment |= settings.environment() | dict(variables)
        forked = fork_server.fork([command], environment, {READY_FD: write_end}) if fork_server else None
        # -P keeps the working directory off the path, so that the child runs this very install.
        python = [sys.executable, "-P", "-m", "kvbaton", command]
        super().__init__(name, forked or spawn(python, environment | {READY_FD: str(write_end)}, [write_end]))
        os.close(write_end)
        self._pipe = os.fdopen(read_end, "rb", buffering=0)
        self.start_error: KvbatonError | None = None  # the error that it reported on the pipe, if any

    async def address(self, seconds: float = START_TIMEOUT_SECONDS) -> str:
        """Waits until the service is ready. Call it once."""
        try:
            async with asyncio.timeout(seconds):
                reply = (await self._read()).decode(errors="replace")
                if reply.startswith("!"):
                    code, _, message = reply[1:].partition(" ")
                    self.start_error, reply = KvbatonError(message, Code[code]), ""
                    self._pipe.close()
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
        if self._pipe.closed:
            return b""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._pipe.fileno())
        if not (data := self._pipe.read(4096)):
            self._pipe.close()
        return data
