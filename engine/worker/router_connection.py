"""A group's end of one router's stream. What happens between two writes goes out as one report."""

import asyncio

from kvbaton.common import rpc
from kvbaton.common.watchdog import HEARTBEAT_SECONDS
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import Report


class RouterConnection:
    def __init__(self, info: GroupInfo, cached: list[bytes]) -> None:
        self.report = Report(info=info)
        self.starts_seen = 0
        self.compatible = True  # until the router says otherwise
        self.written = asyncio.Event()  # all that was flushed is on its way
        self._cache_changes = dict.fromkeys(cached, True)
        self._state = Report()  # the fields that every report repeats
        self._due = asyncio.Event()

    def flush(self, state: Report, cache_changes: dict[bytes, bool]) -> None:
        """Has the report sent, if there is any news."""
        state.starts_seen = self.starts_seen
        self._cache_changes |= cache_changes
        if self._cache_changes or self.report.ByteSize() or self._state != state:
            self._state.CopyFrom(state)
            self.written.clear()
            self._due.set()

    async def write_reports(self, context: rpc.Context) -> None:
        while await self._due.wait():
            self._due.clear()
            report, self.report = self.report, Report()
            report.MergeFrom(self._state)
            for block_hash, cached in self._cache_changes.items():
                (report.cached if cached else report.evicted).append(block_hash)
            self._cache_changes = {}
            await context.write(report)
            if not self._due.is_set():
                self.written.set()

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._due.set()
