"""A group's end of its routers' connections. All that happens between two writes goes out as one report."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from kvbaton.common import rpc
from kvbaton.common.watchdog import HEARTBEAT_SECONDS, Watchdog
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import Command, Report

MAX_REPORT_WAIT_SECONDS = 0.5  # how long a router that reads slowly may hold up an isolated step


class RouterConnection:
    def __init__(self, info: GroupInfo, cached: list[bytes]) -> None:
        self.report = Report(info=info)  # the next one, to which the role adds its news
        self.requests_seen = 0
        self.compatible = True  # false once the router has said that it serves another model
        self.written = asyncio.Event()  # set while all that was flushed has been written
        self._cache_changes = dict.fromkeys(cached, True)
        self._state = Report()  # the fields that every report repeats
        self._write_due = asyncio.Event()

    def flush(self, state: Report, cache_changes: dict[bytes, bool]) -> None:
        """Has the report sent, if it has any news."""
        state.requests_seen = self.requests_seen
        self._cache_changes |= cache_changes
        if self._cache_changes or self.report.ByteSize() or self._state != state:
            self._state.CopyFrom(state)
            self.written.clear()
            self._write_due.set()

    async def write_reports(self, context: rpc.Context) -> None:
        while await self._write_due.wait():
            self._write_due.clear()
            report, self.report = self.report, Report()
            report.MergeFrom(self._state)
            for block_hash, cached in self._cache_changes.items():
                (report.cached if cached else report.evicted).append(block_hash)
            self._cache_changes = {}
            await context.write(report)
            if not self._write_due.is_set():
                self.written.set()

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._write_due.set()


class RouterConnections:
    def __init__(self) -> None:
        self._routers: list[RouterConnection] = []

    def __len__(self) -> int:
        return len(self._routers)

    @property
    def want_this_group(self) -> bool:
        return not self._routers or any(router.compatible for router in self._routers)

    @property
    def all_written(self) -> bool:
        return all(router.written.is_set() for router in self._routers)

    async def serve(
        self,
        router: RouterConnection,
        commands: AsyncIterator[Command],
        context: rpc.Context,
        handle: Callable[[RouterConnection, Command], None],
        liveness_timeout: float,
    ) -> None:
        """Returns when the router has left, or has been silent for `liveness_timeout`."""
        watchdog = Watchdog(liveness_timeout)

        async def read() -> None:
            async for command in commands:
                watchdog.feed()
                handle(router, command)

        self._routers.append(router)
        loops = (read(), watchdog.expired(), router.write_reports(context), router.send_heartbeats())
        tasks = list(map(asyncio.create_task, loops))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._routers.remove(router)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def flush(self, state: Report, cache_changes: dict[bytes, bool]) -> None:
        for router in self._routers:
            router.flush(state, cache_changes)

    async def wait_until_written(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_REPORT_WAIT_SECONDS):
                for router in list(self._routers):
                    await router.written.wait()
