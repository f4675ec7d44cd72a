"""A group's end of one router's connection. All that happens between two writes goes out as one report."""

import asyncio

from kvbaton.common import rpc
from kvbaton.common.watchdog import HEARTBEAT_SECONDS
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import Report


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
