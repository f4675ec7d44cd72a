"""A group's end of one router's stream. What happens between two writes goes out as one report."""

import asyncio

from kvbaton.common import rpc
from kvbaton.protos.v1.types_pb2 import GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import Report


class Link:
    def __init__(self, info: GroupInfo, cached: list[bytes]) -> None:
        self.report = Report(info=info)
        self.starts_seen = 0
        self._cache_changes = dict.fromkeys(cached, True)
        self._last: tuple[Load, int] | None = None
        self._due = asyncio.Event()

    def flush(self, load: Load, cache_changes: dict[bytes, bool]) -> None:
        """Has the report sent, if there is any news."""
        self._cache_changes |= cache_changes
        if self._cache_changes or self.report.ByteSize() or self._last != (load, self.starts_seen):
            self._last = (load, self.starts_seen)
            self.report.load.CopyFrom(load)
            self.report.starts_seen = self.starts_seen
            self._due.set()

    async def write_reports(self, context: rpc.Context) -> None:
        while await self._due.wait():
            self._due.clear()
            report, self.report = self.report, Report()
            for block_hash, cached in self._cache_changes.items():
                (report.cached if cached else report.evicted).append(block_hash)
            self._cache_changes = {}
            await context.write(report)
