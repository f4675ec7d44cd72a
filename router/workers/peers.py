"""The mesh's other routers. A dead one's registration stays in Redis for some seconds, so each is watched."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.common import rpc
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.router.workers.events import EventLog

RETRY_SECONDS = 0.5
STOP_SECONDS = 0.2  # if the whole mesh is being stopped, this router ends before it reports a loss
INHERIT_SECONDS = 1


class PeerRouters:
    """A router's health service has an entry named by its id, which is SERVING until it gets SIGTERM."""

    def __init__(self, me: RouterStatus, dialer: rpc.Dialer, events: EventLog) -> None:
        self._me, self._dialer, self._events = me, dialer, events
        self._registered: dict[str, RouterStatus] = {}  # by id
        self._watched: set[str] = set()
        self._gone: set[str] = set()  # those of the watched that have stopped answering
        self._changed = asyncio.Event()

    def live(self) -> list[RouterStatus]:
        """A dead router that had this one's address is left out too."""
        others = (router for router in self._registered.values() if router.address != self._me.address)
        return [router for router in others if router.id not in self._gone]

    def set_registered(self, routers: list[RouterStatus]) -> None:
        self._registered = {router.id: router for router in routers if router.id != self._me.id}
        self._changed.set()

    async def run(self) -> None:
        predecessors: set[str] = set()
        async with asyncio.TaskGroup() as tasks:
            while await self._changed.wait():
                self._changed.clear()
                for id, router in self._registered.items():
                    if router.address != self._me.address and id not in self._watched:
                        self._watched.add(id)
                        tasks.create_task(self._watch(router))
                    elif router.address == self._me.address and id not in predecessors:
                        predecessors.add(id)
                        tasks.create_task(self._report_predecessor(id))

    async def _report_predecessor(self, id: str) -> None:
        """A router that stops in order withdraws its registration, so this one has died."""
        await asyncio.sleep(INHERIT_SECONDS)  # for the events in Redis, which may have its loss already
        if not any(event.id == id for event in self._events.recent()):
            self._events.add("loss", id, f"{id} was lost: it went away.")
        self._events.add("restart", self._me.id, f"{self._me.id} has replaced {id}.")

    async def _watch(self, router: RouterStatus) -> None:
        tls = self._dialer.credentials.tls
        try:
            async with rpc.open_channel(
                self._dialer.api, router.address, tls, rpc.CLIENT_KEEPALIVE
            ) as channel:
                while router.id in self._registered:
                    await self._follow(HealthStub(channel), router)
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._watched.remove(router.id)
            self._gone.discard(router.id)

    async def _follow(self, health: Any, router: RouterStatus) -> None:
        """Returns when the call ends. A router that has never answered stays listed as Redis has it."""
        id, last = router.id, None
        with suppress(grpc.aio.AioRpcError):
            async for reply in health.Watch(HealthCheckRequest(service=id)):
                if reply.status == HealthCheckResponse.SERVICE_UNKNOWN:  # another process has its address
                    break
                self._gone.discard(id)
                if self._events.is_lost(id):
                    self._events.add("restart", id, f"{id} answers again.")
                last = reply.status
        if last == HealthCheckResponse.SERVING:
            self._gone.add(id)
            await asyncio.sleep(STOP_SECONDS)
            self._events.add("loss", id, f"{id} was lost: it stopped answering.")
        elif last is not None:
            self._gone.add(id)
            self._events.add("drain", id, f"{id} has stopped.")
