"""The service's handles on the workers of child.py."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from kvbaton.common.fork_server import LENGTH, ForkServer, pack
from kvbaton.common.sandbox.child import run_worker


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
            self._writer.write(pack((seconds, niceness, work)))
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            result, self.memory_bytes = pickle.loads(await self._reader.readexactly(length))
        except (OSError, EOFError):
            raise WorkerDied from None
        return result

    def close(self) -> None:
        """Kills it, even in the middle of a call."""
        self._writer.transport.abort()


class ForkedWorkers:
    def __init__(self, build: Callable[[], object]) -> None:
        """`build` must be picklable. It makes the object that the workers' functions get."""
        self._server = ForkServer(build, run_worker)

    async def fork(self) -> WorkerProcess:
        return WorkerProcess(*await asyncio.open_unix_connection(sock=await self._server.fork()))

    def close(self) -> None:
        self._server.close()
