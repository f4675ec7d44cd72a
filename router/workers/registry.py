"""The worker groups that are connected to this router, in a prefill pool and a decode pool."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from random import Random

from kvbaton.common.model.cache import CacheSpec
from kvbaton.common.model.fingerprint import differences, protocol_mismatch
from kvbaton.protos.v1.router_pb2 import GroupStatus, RouterStatus
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL, GroupInfo
from kvbaton.protos.v1.worker_pb2 import Command, Empty, Report
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.mesh_boundary import MeshBoundary
from kvbaton.router.workers.pool import WorkerPool


class WorkerRegistry:
    def __init__(
        self,
        fingerprint: Mapping[str, str],
        cache_for: Callable[[int, int], CacheSpec],
        rng: Random | None = None,
        boundary: MeshBoundary | None = None,
    ) -> None:
        """The first two are of the router's own model, and the second takes a group's TP and PP.

        With no `boundary`, every group is the mesh's.
        """
        self._cache_for = cache_for
        self._fingerprint, self.boundary = (
            fingerprint,
            boundary or MeshBoundary(RouterStatus(), is_named=True),
        )
        self.kept_for_old_requests: set[str] = set()  # the addresses that `serve` has put on standby
        self.groups: dict[str, WorkerGroup] = {}
        self.prefill, self.decode = WorkerPool(rng or Random()), WorkerPool(rng or Random())
        self._subscribers: list[asyncio.Event] = []

    def add(self, first_report: Report) -> WorkerGroup:
        info = first_report.info
        problem = self._incompatibility(info)  # Another model's layout may not fit ours.
        group = WorkerGroup(info, self._cache_for(*(1, 1) if problem else (info.tp, info.pp)), problem)
        if group.problem:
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
            if self.boundary.is_own(group.info) or group.requests_sent:  # so this may be a rollout
                self.boundary.adopt(each.info for each in self.groups.values() if not each.problem)
            self._refresh_pool_of(group)
        group.on_report(report)

    def remove(self, group: WorkerGroup) -> None:
        del self.groups[group.info.id]
        self._pool_of(group).index(group, (), group.cached)
        self._refresh_pool_of(group)
        group.on_disconnected()

    def is_on_standby(self, group: WorkerGroup) -> bool:
        """Such a group gets only the requests that no other can serve."""
        return group.info.address in self.kept_for_old_requests or not self.boundary.is_own(group.info)

    def decode_groups_in_service(self) -> Iterator[WorkerGroup]:
        return (group for group in self.decode.ready if not self.is_on_standby(group))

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
        """Why the router does not use it, or why it can exchange KV with no group of the other pool."""
        if not group.problem and self.is_on_standby(group) and any(self.decode_groups_in_service()):
            if self.boundary.is_own(group.info):
                return "It only finishes the requests that began before the update."
            return (
                "Its weights are not the router's, so it is on standby until one of the other groups drains."
            )
        others = (self.decode if group.info.role == ROLE_PREFILL else self.prefill).by_fingerprint.values()
        differing = [differences(group.info.fingerprint, other.info.fingerprint) for other in others]
        if group.problem or not differing or not all(differing):
            return group.problem
        fewest = min(differing, key=len)
        return f"It exchanges no KV: the other pool differs in {', '.join(fewest)}."

    def _incompatibility(self, info: GroupInfo) -> str:
        if "protocol" in (differing := differences(self._fingerprint, info.fingerprint)):
            return protocol_mismatch(info.fingerprint)
        return f"It differs from the router's model in {', '.join(differing)}." if differing else ""

    def _pool_of(self, group: WorkerGroup) -> WorkerPool:
        return self.prefill if group.info.role == ROLE_PREFILL else self.decode

    def _refresh_pool_of(self, changed: WorkerGroup) -> None:
        role = changed.info.role
        self._pool_of(changed).refresh(group for group in self.groups.values() if group.info.role == role)
        self.notify()
