"""The worker groups that are connected to this router, in a prefill pool and a decode pool."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from random import Random

from kvbaton.common.fingerprint import differences
from kvbaton.protos.v1.router_pb2 import GroupStatus
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL
from kvbaton.protos.v1.worker_pb2 import Command, Empty, Report
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.pool import WorkerPool


class WorkerRegistry:
    def __init__(self, fingerprint: Mapping[str, str], rng: Random | None = None) -> None:
        """`fingerprint` is that of the router's own model."""
        self._fingerprint = fingerprint
        self.groups: dict[str, WorkerGroup] = {}
        self.prefill, self.decode = WorkerPool(rng or Random()), WorkerPool(rng or Random())
        self._subscribers: list[asyncio.Event] = []

    def add(self, first_report: Report) -> WorkerGroup:
        info = first_report.info
        differing = ", ".join(differences(self._fingerprint, info.fingerprint))
        group = WorkerGroup(info, f"It differs from the router's model in {differing}." if differing else "")
        if differing:
            group.send(Command(incompatible=Empty()))
        self.groups[info.id] = group
        self.on_report(group, first_report)
        self._refresh_pool_of(group)
        return group

    def on_report(self, group: WorkerGroup, report: Report) -> None:
        if report.cached or report.evicted:
            self._pool_of(group).index(group, report.cached, report.evicted)
        if report.draining != group.draining:
            group.draining = report.draining
            self._refresh_pool_of(group)
        group.on_report(report)

    def remove(self, group: WorkerGroup) -> None:
        del self.groups[group.info.id]
        self._pool_of(group).index(group, (), group.cached)
        self._refresh_pool_of(group)
        group.on_disconnected()

    async def changes(self) -> AsyncIterator[None]:
        """Yields at once, and then after groups have joined, left or begun to drain."""
        self._subscribers.append(changed := asyncio.Event())
        while True:
            changed.clear()
            yield
            await changed.wait()

    def notify(self) -> None:
        """Makes `changes` yield."""
        for subscriber in self._subscribers:
            subscriber.set()

    def status(self) -> list[GroupStatus]:
        return [
            GroupStatus(info=group.info, load=group.load, state=group.state, problem=self.problem_of(group))
            for group in sorted(self.groups.values(), key=lambda group: (group.info.role, group.info.id))
        ]

    def problem_of(self, group: WorkerGroup) -> str:
        """Why the router cannot use it, or why it can exchange KV with no group of the other pool."""
        others = (self.decode if group.info.role == ROLE_PREFILL else self.prefill).by_fingerprint.values()
        differing = [differences(group.info.fingerprint, other.info.fingerprint) for other in others]
        if group.problem or not differing or not all(differing):
            return group.problem
        fewest = min(differing, key=len)
        return f"It exchanges no KV: the other pool differs in {', '.join(fewest)}."

    def _pool_of(self, group: WorkerGroup) -> WorkerPool:
        return self.prefill if group.info.role == ROLE_PREFILL else self.decode

    def _refresh_pool_of(self, changed: WorkerGroup) -> None:
        role = changed.info.role
        self._pool_of(changed).refresh(group for group in self.groups.values() if group.info.role == role)
        self.notify()
