"""A Redis server for one mesh. It listens on a socket that only this user can reach, and saves nothing."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.launch.child_process import ChildProcess, spawn, stop
from kvbaton.launch.private_folder import private_folder
from kvbaton.launch.supervisor import restart_forever

START_TIMEOUT_SECONDS = 10
MAX_MEMORY = "512mb"


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


@asynccontextmanager
async def private_redis(program: str) -> AsyncIterator[str]:
    """Yields its URL. If it dies it is restarted empty, and the services write their state again."""
    with private_folder() as folder:
        socket, log = Path(folder, "redis.sock"), Path(folder, "redis.log")
        options = {
            "port": 0,
            "unixsocket": socket,
            "unixsocketperm": 600,
            "save": "",
            "maxmemory": MAX_MEMORY,
            "maxmemory-policy": "volatile-lru",  # the records that ended longest ago go first
            "dir": folder,
            "logfile": log,
        }
        flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        latest: list[ChildProcess] = []

        async def start() -> None:
            socket.unlink(missing_ok=True)
            latest[:] = [ChildProcess("Redis", spawn([program, *flags], os.environ))]
            for _ in range(START_TIMEOUT_SECONDS * 100):
                if socket.exists() or not latest[0].running:
                    break
                await asyncio.sleep(0.01)
            if not socket.exists():
                await stop(latest)
                last_line = log.read_text().strip().rpartition("\n")[2] if log.exists() else ""
                raise KvbatonError(
                    f"{program} did not start. {last_line} Mend it, or give --redis-url.", Code.UNAVAILABLE
                )

        try:
            await start()
            async with asyncio.TaskGroup() as tasks:
                supervisor = tasks.create_task(restart_forever("Redis", lambda: latest[0].wait(), start))
                yield f"unix://{socket}"
                supervisor.cancel()
        finally:
            await stop(latest)
