"""Keeps an Attach call open to every known worker group.

A group is in the registry for as long as that connection lives. Redis is used only to find addresses, so
a group stays in service when Redis fails, and a dead group leaves before its registration expires.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import grpc

from kvbaton.common import rpc
from kvbaton.common.service import log
from kvbaton.common.watchdog import HEARTBEAT_SECONDS, Watchdog, within
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL, GroupInfo, Role
from kvbaton.protos.v1.worker_pb2 import Command, Report
from kvbaton.protos.v1.worker_pb2_grpc import DecodeStub, PrefillStub
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.membership import Membership
from kvbaton.router.workers.registry import WorkerRegistry

RETRY_SECONDS = 0.5
FIRST_REPORT_SECONDS = 5
WARN_AFTER_FAILURES = 30  # in a row. Fewer are normal while a dead group is still registered.
_BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError, EOFError)

_Call: TypeAlias = "grpc.aio.StreamStreamCall[Command, Report]"
EndpointSource = Literal["settings", "launcher", "redis"]


class Endpoint(NamedTuple):
    role: Role.ValueType
    address: str


def endpoints_at(prefill: Iterable[str], decode: Iterable[str]) -> set[Endpoint]:
    return {Endpoint(ROLE_PREFILL, a) for a in prefill} | {Endpoint(ROLE_DECODE, a) for a in decode}


class WorkerConnector:
    def __init__(
        self, registry: WorkerRegistry, membership: Membership, dialer: rpc.Dialer, liveness_timeout: float
    ) -> None:
        self._membership = membership
        self._registry, self._dialer, self._liveness_timeout = registry, dialer, liveness_timeout
        self._known: dict[EndpointSource, set[Endpoint]] = {}
        self._connected: set[Endpoint] = set()
        self._failures: Counter[str] = Counter()  # in a row, by address
        self._last_group_at: dict[str, str] = {}  # its id, by address
        self._connect_due = asyncio.Event()

    def set_endpoints(self, source: EndpointSource, endpoints: set[Endpoint]) -> None:
        """Replaces what this source listed before. A live connection stays even if nothing lists it."""
        self._known[source] = endpoints
        listed = (each for source, known in self._known.items() if source != "redis" for each in known)
        self._registry.boundary.listed = {endpoint.address for endpoint in listed}
        self._connect_due.set()

    async def run(self) -> None:
        async def retry() -> None:
            while True:
                self._connect_due.set()
                await asyncio.sleep(RETRY_SECONDS)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(retry())
            while await self._connect_due.wait():
                self._connect_due.clear()
                known = set[Endpoint]().union(*self._known.values())
                self._failures = Counter({address: self._failures[address] for _, address in known})
                for address in self._last_group_at.keys() - self._failures.keys():
                    del self._last_group_at[address]
                for endpoint in sorted(known - self._connected):
                    self._connected.add(endpoint)
                    tasks.create_task(self._connect(endpoint))

    async def _connect(self, endpoint: Endpoint) -> None:
        try:
            async with self._dialer.channel(endpoint.address) as channel:
                stub = PrefillStub(channel) if endpoint.role == ROLE_PREFILL else DecodeStub(channel)
                call = stub.Attach(metadata=self._dialer.metadata)
                report = await within(FIRST_REPORT_SECONDS, call.read())
                if isinstance(report, Report) and self._is_wanted(report.info):
                    await self._keep_registered(endpoint.address, call, report)
        except* _BROKEN as failures:
            self._count_failure(endpoint.address, failures.exceptions[0])
        finally:
            self._connected.remove(endpoint)

    def _is_wanted(self, info: GroupInfo) -> bool:
        return info.id not in self._registry.groups and not self._registry.boundary.excludes(info)

    def _count_failure(self, address: str, failure: BaseException) -> None:
        self._failures[address] += 1
        if self._failures[address] != WARN_AFTER_FAILURES:
            return
        error = failure if isinstance(failure, grpc.aio.AioRpcError) else None
        if (id := self._last_group_at.get(address)) and (error is None or rpc.is_connection_lost(error)):
            log.warning("Nothing has replaced %s at %s yet. See that group's log.", id, address)
        else:
            cause = error.details() if error else "it sends no report"
            log.warning("Cannot use the group at %s; check its address, token and TLS: %s", address, cause)

    async def _keep_registered(self, address: str, call: _Call, first_report: Report) -> None:
        info, group = first_report.info, self._registry.add(first_report)
        self._failures.pop(address, None)
        self._membership.on_joined(group)
        if problem := self._registry.problem_of(group):
            log.warning("%s: %s", info.id, problem)
        try:
            await self._exchange_messages(call, group)
            log.warning(
                "%s seems to be another mesh's, so it is left. Give each mesh a --mesh-name.", info.id
            )
        except* _BROKEN as failures:
            self._last_group_at[address] = info.id
            self._membership.on_left(group, is_silent=isinstance(failures.exceptions[0], TimeoutError))
        finally:
            self._registry.remove(group)

    async def _exchange_messages(self, call: _Call, group: WorkerGroup) -> None:
        """Raises one of `_BROKEN` when the connection ends. Returns if the group is another mesh's."""
        watchdog = Watchdog(self._liveness_timeout)

        async def write_commands() -> None:
            while True:
                await call.write(await group.commands.get())

        async def read_reports() -> None:
            while isinstance(report := await call.read(), Report):
                watchdog.feed()
                if report.draining and not group.draining:
                    self._membership.on_draining(group)
                self._registry.on_report(group, report)
            raise EOFError

        async def raise_on_silence() -> None:
            await watchdog.expired()
            raise TimeoutError

        async with asyncio.TaskGroup() as tasks:
            loops = list(map(tasks.create_task, (write_commands(), read_reports(), raise_on_silence())))
            while not self._registry.boundary.excludes(group.info):
                group.send(Command())  # a heartbeat
                await asyncio.sleep(HEARTBEAT_SECONDS)
            for loop in loops:
                loop.cancel()
