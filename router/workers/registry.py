"""Finds the worker groups and stays attached to them.

Redis only says where to knock. A group is in service for as long as its stream lives.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.credentials import Credentials
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fingerprint import differences
from kvbaton.common.service import log
from kvbaton.common.store import RedisStore
from kvbaton.common.watchdog import HEARTBEAT_SECONDS, Watchdog, within
from kvbaton.protos.v1.router_pb2 import GroupStatus, RouterStatus
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL, Role
from kvbaton.protos.v1.worker_pb2 import Command, Report, Signal
from kvbaton.protos.v1.worker_pb2_grpc import DecodeStub, PrefillStub
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.launcher_client import LauncherClient
from kvbaton.router.workers.pool import WorkerPool

POLL_SECONDS = 0.5
GREETING_SECONDS = 5
WARN_AFTER = 30  # failures to attach
_BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError, EOFError)

Door = tuple[Role.ValueType, str]  # a role and an address


def doors_at(prefill: Iterable[str], decode: Iterable[str]) -> set[Door]:
    return {(ROLE_PREFILL, address) for address in prefill} | {(ROLE_DECODE, address) for address in decode}


class WorkerRegistry:
    def __init__(
        self,
        fingerprint: Mapping[str, str],
        given: set[Door],
        credentials: Credentials,
        liveness_timeout: float,
    ) -> None:
        self._credentials, self._liveness_timeout = credentials, liveness_timeout
        self._failures: Counter[str] = Counter()  # in a row, by address
        self.routers: list[RouterStatus] = []  # as Redis last listed them
        self._fingerprint, self._given = fingerprint, given
        self._launched: set[Door] = set()
        self.groups: dict[str, WorkerGroup] = {}
        self.prefill, self.decode = WorkerPool(), WorkerPool()
        self._attached: set[Door] = set()
        self.changed = asyncio.Event()

    def status(self) -> list[GroupStatus]:
        return [
            GroupStatus(
                info=group.info,
                load=group.load,
                state=group.state,
                problem=group.problem or self._why_unpaired(group),
            )
            for group in sorted(self.groups.values(), key=lambda group: (group.info.role, group.info.id))
        ]

    async def watch(self, store: RedisStore | None, launcher: LauncherClient | None) -> None:
        registered: set[Door] = set()  # kept while Redis is away, so that a thawed group is found again
        async with asyncio.TaskGroup() as tasks:

            def knock(doors: set[Door]) -> None:
                for door in doors - self._attached:
                    self._attached.add(door)
                    tasks.create_task(self._attach(*door))

            async def read_registrations(store: RedisStore) -> None:
                nonlocal registered
                while True:
                    with suppress(KvbatonError):
                        registered = {(info.role, info.address) for info in await store.groups()}
                        knock(registered)
                        await self.find_routers(store)
                    await asyncio.sleep(POLL_SECONDS)

            async def read_rosters(launcher: LauncherClient) -> None:
                async for roster in launcher.rosters():
                    self._launched = doors_at(roster.prefill, roster.decode)
                    knock(self._launched)

            if store:
                tasks.create_task(read_registrations(store))
            if launcher:
                tasks.create_task(read_rosters(launcher))
            while True:
                knock(doors := self._given | self._launched | registered)
                self._failures = Counter({address: self._failures[address] for _, address in doors})
                await asyncio.sleep(POLL_SECONDS)

    async def find_routers(self, store: RedisStore) -> None:
        self.routers = await store.routers()

    def join(self, greeting: Report) -> WorkerGroup:
        info = greeting.info
        differing = ", ".join(differences(self._fingerprint, info.fingerprint))
        group = WorkerGroup(info, f"It differs from the router's model in {differing}." if differing else "")
        if differing:
            group.send(Command(incompatible=Signal()))
        self.groups[info.id] = group
        self.receive(group, greeting)
        self._refresh(group)
        return group

    def receive(self, group: WorkerGroup, report: Report) -> None:
        if report.cached or report.evicted:
            self._pool_of(group).index(group, report.cached, report.evicted)
        if report.draining != group.draining:
            group.draining = report.draining
            self._refresh(group)
        group.receive(report)

    def leave(self, group: WorkerGroup) -> None:
        del self.groups[group.info.id]
        self._pool_of(group).index(group, (), group.cached)
        self._refresh(group)
        group.close()

    def _pool_of(self, group: WorkerGroup) -> WorkerPool:
        return self.prefill if group.info.role == ROLE_PREFILL else self.decode

    def _refresh(self, changed: WorkerGroup) -> None:
        role = changed.info.role
        self._pool_of(changed).refresh(group for group in self.groups.values() if group.info.role == role)
        self.changed.set()

    def _why_unpaired(self, group: WorkerGroup) -> str:
        others = (self.decode if group.info.role == ROLE_PREFILL else self.prefill).by_fingerprint.values()
        apart = [differences(group.info.fingerprint, other.info.fingerprint) for other in others]
        if not apart or not all(apart):
            return ""
        closest = min(apart, key=len)
        return f"It exchanges no KV: the other pool differs in {', '.join(closest)}."

    async def _attach(self, role: Role.ValueType, address: str) -> None:
        try:
            async with rpc.channel(address, self._credentials.tls) as channel:
                stub = PrefillStub(channel) if role == ROLE_PREFILL else DecodeStub(channel)
                call = stub.Attach(metadata=self._credentials.metadata)
                greeting = await within(GREETING_SECONDS, call.read())
                if isinstance(greeting, Report) and greeting.info.id not in self.groups:
                    await self._serve(call, greeting)
        except* _BROKEN as failures:
            self._explain(address, failures.exceptions[0])
        finally:
            self._attached.remove((role, address))

    def _explain(self, address: str, failure: BaseException) -> None:
        """A dead group's registration lingers a little, so only a door that stays shut is news."""
        self._failures[address] += 1
        if self._failures[address] == WARN_AFTER:
            cause = failure.details() if isinstance(failure, grpc.aio.AioRpcError) else "no greeting"
            log.warning("Cannot use the group at %s; check its address, token and TLS: %s", address, cause)

    async def _serve(self, call: "grpc.aio.StreamStreamCall[Command, Report]", greeting: Report) -> None:
        info, group = greeting.info, self.join(greeting)
        self._failures.pop(info.address, None)
        given = (info.role, info.address) in self._given | self._launched
        log.log(logging.DEBUG if given else logging.INFO, "%s joined", info.id)
        if problem := group.problem or self._why_unpaired(group):
            log.warning("%s: %s", info.id, problem)
        try:
            await self._carry(call, group)
        except* _BROKEN as failures:
            frozen = isinstance(failures.exceptions[0], TimeoutError)
            what = "has drained" if group.draining else "is silent" if frozen else "went away"
            log.log(logging.INFO if group.draining else logging.WARNING, "%s %s", info.id, what)
        finally:
            self.leave(group)

    async def _carry(self, call: "grpc.aio.StreamStreamCall[Command, Report]", group: WorkerGroup) -> None:
        watchdog = Watchdog(self._liveness_timeout)

        async def write() -> None:
            while True:
                await call.write(await group.commands.get())

        async def beat() -> None:
            while True:
                group.send(Command())
                await asyncio.sleep(HEARTBEAT_SECONDS)

        async def watch() -> None:
            await watchdog.expired()
            raise TimeoutError

        async with asyncio.TaskGroup() as tasks:
            for duty in (write(), beat(), watch()):
                tasks.create_task(duty)
            while isinstance(report := await call.read(), Report):
                watchdog.feed()
                self.receive(group, report)
            raise EOFError
