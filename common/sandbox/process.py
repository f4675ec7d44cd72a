"""The service's handles on the processes of child.py."""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.sandbox import child
from kvbaton.common.service import log

RETRY_SECONDS = 0.1


class WorkerDied(Exception):
    """It crashed, passed a limit or was closed."""


class WorkerProcess:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.memory_bytes = 0  # the most that it has used, beyond what it shares with the fork server

    async def call(self, seconds: float, niceness: int, work: Callable[[Any], object]) -> Any:
        """Returns the work's result or its exception. The worker must be closed if this raises."""
        if self._writer.is_closing():
            raise WorkerDied
        try:
            self._writer.write(child.pack((seconds, niceness, work)))
            (length,) = child.LENGTH.unpack(await self._reader.readexactly(child.LENGTH.size))
            result, self.memory_bytes = pickle.loads(await self._reader.readexactly(length))
        except (OSError, EOFError):
            raise WorkerDied from None
        return result

    def close(self) -> None:
        """Kills it, even in the middle of a call."""
        self._writer.transport.abort()


class ForkServer:
    """It starts at its first use, starts again if it dies, and ends with this process."""

    def __init__(self, build: Callable[[], object]) -> None:
        """`build` must be picklable. It makes the object that the workers' functions get."""
        self._build, self._lock = build, asyncio.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def fork(self) -> WorkerProcess:
        with suppress(OSError, EOFError):
            return await self._fork()
        await asyncio.sleep(RETRY_SECONDS)  # the server may have died a moment ago
        try:
            return await self._fork()
        except (OSError, EOFError) as error:
            log.warning("The sandbox cannot start a process: %r", error)
            raise KvbatonError("The server lacks resources. Try again shortly.", Code.UNAVAILABLE) from None

    def close(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()

    async def _fork(self) -> WorkerProcess:
        ours, theirs = socket.socketpair()
        with ExitStack() as on_failure:
            with theirs:
                reader, writer = await asyncio.open_unix_connection(sock=ours)
                on_failure.callback(writer.close)
                await self._send(theirs)
            await reader.readexactly(len(child.READY))
            on_failure.pop_all()
        return WorkerProcess(reader, writer)

    async def _send(self, connection: socket.socket) -> None:
        async with self._lock:
            if self._running and self._running[0].poll() is not None:
                log.warning("The sandbox's fork server has ended. Starting it again.")
                self.close()
            self._running = self._running or await self._start()
            socket.send_fds(self._running[1], [b"."], [connection.fileno()])

    async def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        control.setblocking(False)
        with theirs:
            command = [sys.executable, "-P", "-m", child.__name__]
            process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)  # noqa: ASYNC220
        try:
            await asyncio.get_running_loop().sock_sendall(control, child.pack(self._build))
        except BaseException:
            control.close()
            raise
        return process, control
