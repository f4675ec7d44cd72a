"""The Redis servers of one mesh. Each listens on a socket that only this user can reach.

There are two, so that the journal is never written to disk and never evicts a stored response.
"""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.store import RedisStore
from kvbaton.launch.child_process import ChildProcess, spawn, stop
from kvbaton.launch.supervisor import restart_forever

START_TIMEOUT_SECONDS = 120  # it may have stored responses to read
MAX_JOURNAL_MEMORY = "512mb"


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def journal_redis(program: str, folder: Path) -> AbstractAsyncContextManager[str]:
    """It saves nothing. If it dies it is restarted empty, and the services write their state again."""
    options = {
        "dir": folder,
        "maxmemory": MAX_JOURNAL_MEMORY,
        "maxmemory-policy": "volatile-lru",  # the records that ended longest ago go first
    }
    return _redis(program, "Redis", folder / "redis", options)


def responses_redis(program: str, folder: Path, data: Path) -> AbstractAsyncContextManager[str]:
    """It answers a write only once that is on disk in `data`. The keys' quotas bound its memory."""
    options = {
        "dir": data,
        "appendonly": "yes",
        "appendfsync": "always",
        "aof-use-rdb-preamble": "no",  # every version of Redis and Valkey reads plain commands
        "auto-aof-rewrite-min-size": "1mb",
    }
    return _redis(program, "The Redis of responses", folder / "responses", options)


@asynccontextmanager
async def _redis(program: str, name: str, stem: Path, own: Mapping[str, object]) -> AsyncIterator[str]:
    """Yields its URL, and restarts it whenever it dies."""
    socket, log = stem.with_suffix(".sock"), stem.with_suffix(".log")
    options = {"port": 0, "unixsocket": socket, "unixsocketperm": 600, "save": "", "logfile": log, **own}
    flags = [word for option, value in options.items() for word in (f"--{option}", str(value))]
    url, latest = f"unix://{socket}", list[ChildProcess]()

    async def start() -> None:
        latest[:] = [ChildProcess(name, spawn([program, *flags], os.environ, umask=0o077))]
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_SECONDS):
                while latest[0].running:
                    if await _answers(url):
                        return
                    await asyncio.sleep(0.01)
        await stop(latest)
        last_line = log.read_text().strip().rpartition("\n")[2] if log.exists() else ""
        message = f"{program} did not start in {own['dir']}. {last_line} Mend it, or give --redis-url."
        raise KvbatonError(message, Code.UNAVAILABLE)

    try:
        await start()
        async with asyncio.TaskGroup() as tasks:
            supervisor = tasks.create_task(restart_forever(name, lambda: latest[0].wait(), start))
            yield url
            supervisor.cancel()
    finally:
        await stop(latest)


async def _answers(url: str) -> bool:
    store = RedisStore(url)
    try:
        with suppress(KvbatonError):
            await store.ping()
        return bool(store.reachable)
    finally:
        await store.close()
