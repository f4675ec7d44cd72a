"""Finds the worker groups and stays attached to them.

Redis only says where to knock. A group is in service for as long as its stream lives.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fingerprint import differences
from kvbaton.common.service import log
from kvbaton.common.store import Store
from kvbaton.protos.v1.router_pb2 import GroupStatus
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL, Role
from kvbaton.protos.v1.worker_pb2 import Command, Report
from kvbaton.protos.v1.worker_pb2_grpc import DecodeStub, PrefillStub
from kvbaton.router.group import Group

POLL_SECONDS = 0.5
GREETING_SECONDS = 5

Door = tuple[Role.ValueType, str]  # a role and an address


class Fleet:
    def __init__(self, fingerprint: Mapping[str, str], given: set[Door]) -> None:
        self._fingerprint, self._given = fingerprint, given
        self._groups: dict[str, Group] = {}
        self._attached: set[Door] = set()
        self.changed = asyncio.Event()

    def usable(self, role: Role.ValueType) -> list[Group]:
        return [group for group in self._groups.values() if group.info.role == role and not group.problem]

    def partners(self, decode: Group) -> list[Group]:
        """The prefill groups whose KV means the same to `decode`."""
        return [p for p in self.usable(ROLE_PREFILL) if p.info.fingerprint == decode.info.fingerprint]

    def status(self) -> list[GroupStatus]:
        return [
            GroupStatus(
                info=group.info,
                load=group.load,
                state="incompatible" if group.problem else "ready",
                problem=group.problem or self._why_unpaired(group),
            )
            for group in sorted(self._groups.values(), key=lambda group: (group.info.role, group.info.id))
        ]

    async def watch(self, store: Store | None) -> None:
        async with asyncio.TaskGroup() as tasks:

            def knock(doors: set[Door]) -> None:
                for door in doors - self._attached:
                    self._attached.add(door)
                    tasks.create_task(self._attach(*door))

            while True:
                knock(self._given)
                if store:
                    with suppress(KvbatonError):
                        knock({(info.role, info.address) for info in await store.groups()})
                await asyncio.sleep(POLL_SECONDS)

    def _why_unpaired(self, group: Group) -> str:
        others = self.usable(ROLE_DECODE if group.info.role == ROLE_PREFILL else ROLE_PREFILL)
        apart = [differences(group.info.fingerprint, other.info.fingerprint) for other in others]
        if not apart or not all(apart):
            return ""
        closest = min(apart, key=len)
        return f"It exchanges no KV: the other pool differs in {', '.join(closest)}."

    async def _attach(self, role: Role.ValueType, address: str) -> None:
        try:
            async with rpc.channel(address) as channel:
                call = (PrefillStub(channel) if role == ROLE_PREFILL else DecodeStub(channel)).Attach()
                greeting = await asyncio.wait_for(call.read(), GREETING_SECONDS)
                if isinstance(greeting, Report) and greeting.info.id not in self._groups:
                    await self._serve(call, greeting)
        except* (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError, EOFError) as failures:
            log.debug("No stream to %s: %r", address, failures.exceptions[0])
        finally:
            self._attached.remove((role, address))

    async def _serve(self, call: "grpc.aio.StreamStreamCall[Command, Report]", greeting: Report) -> None:
        info = greeting.info
        differing = ", ".join(differences(self._fingerprint, info.fingerprint))
        group = Group(info, f"It differs from the router's model in {differing}." if differing else "")
        group.receive(greeting)
        self._groups[info.id] = group
        self.changed.set()
        log.log(
            logging.DEBUG if (info.role, info.address) in self._given else logging.INFO, "%s joined", info.id
        )
        if problem := group.problem or self._why_unpaired(group):
            log.warning("%s: %s", info.id, problem)

        async def write() -> None:
            while True:
                await call.write(await group.commands.get())

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(write())
                while isinstance(report := await call.read(), Report):
                    group.receive(report)
                raise EOFError
        except* Exception:
            log.warning("%s left", info.id)
            raise
        finally:
            del self._groups[info.id]
            self.changed.set()
            group.close()
