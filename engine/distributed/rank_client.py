"""A group's end of its stream to one rank."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.credentials import Credentials
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.watchdog import Watchdog, within
from kvbaton.engine.distributed.executor import RankProcess
from kvbaton.protos.v1.rank_pb2 import Order, Outcome
from kvbaton.protos.v1.rank_pb2_grpc import RankStub

LOADING_SILENCE = 60  # seconds; importing a runtime holds the interpreter for long stretches


class RankClient:
    def __init__(self, name: str, process: RankProcess, credentials: Credentials) -> None:
        self.name, self.process, self._credentials = name, process, credentials
        self.watchdog = Watchdog(LOADING_SILENCE)
        self._ids = itertools.count(1)
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._awaited: dict[int, asyncio.Future[Outcome]] = {}

    def tell(self, order: Order) -> None:
        """Sets the order's id."""
        order.id = next(self._ids)
        self._orders.put_nowait(order)

    def ask(self, order: Order) -> asyncio.Future[Outcome]:
        """If the rank fails, `run` raises and this never ends."""
        self.tell(order)
        return self._awaited.setdefault(order.id, asyncio.get_running_loop().create_future())

    async def run(self, everyone: Sequence["RankClient"]) -> None:
        """Carries orders and outcomes, until it raises the cause of the rank's end."""
        async with rpc.Dialer(self._credentials).channel(self.process.address) as channel:
            call = RankStub(channel).Drive(metadata=self._credentials.metadata)

            async def write() -> None:
                while True:
                    await call.write(await self._orders.get())

            async def watch() -> None:
                await self.watchdog.expired()
                raise self._failed(
                    f"has been silent for {self.watchdog.seconds:g} s: it is frozen or cut off."
                )

            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(write())
                    tasks.create_task(watch())
                    while isinstance(outcome := await call.read(), Outcome):
                        self._receive(outcome, everyone)
                    raise EOFError
            except* (grpc.aio.AioRpcError, asyncio.InvalidStateError, EOFError):
                cause = f"cannot be reached at {self.process.address}"
                with suppress(TimeoutError):
                    cause = await within(0.3, self.process.ended())
                raise self._failed(f"{cause}.") from None

    def _receive(self, outcome: Outcome, everyone: Sequence["RankClient"]) -> None:
        self.watchdog.feed()
        if outcome.HasField("notice"):
            for member in everyone:
                member.tell(Order(notice=outcome.notice))
        if outcome.HasField("failure"):
            raise self._failed(f"failed: {outcome.failure}")
        if (waiter := self._awaited.pop(outcome.id, None)) and not waiter.done():
            waiter.set_result(outcome)

    def _failed(self, what: str) -> KvbatonError:
        return KvbatonError(f"{self.name} {what}", Code.UNAVAILABLE)
