"""The group's side of the gRPC stream to one rank."""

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
from kvbaton.protos.v1.rank_pb2 import RankCommand, RankResult
from kvbaton.protos.v1.rank_pb2_grpc import RankStub


class RankClient:
    def __init__(self, name: str, process: RankProcess, credentials: Credentials, silence: float) -> None:
        """`silence` is the seconds for which the rank may send no heartbeat."""
        self.name, self.process, self._credentials = name, process, credentials
        self.watchdog = Watchdog(silence)
        self._ids = itertools.count(1)
        self._commands: asyncio.Queue[RankCommand] = asyncio.Queue()
        self._pending: dict[int, asyncio.Future[RankResult]] = {}
        self._has_ended = False

    def send(self, command: RankCommand) -> None:
        """Assigns the command's id and queues it, without waiting for a result."""
        command.id = next(self._ids)
        self._commands.put_nowait(command)

    def call(self, command: RankCommand) -> asyncio.Future[RankResult]:
        """Sends a command. If the rank fails, `run` raises and the returned future is cancelled."""
        self.send(command)
        result = self._pending[command.id] = asyncio.get_running_loop().create_future()
        if self._has_ended:
            result.cancel()
        return result

    async def run(self, all_clients: Sequence["RankClient"]) -> None:
        """Sends commands and receives results until the rank fails, then raises the cause."""
        try:
            await self._exchange(all_clients)
        finally:  # a cancelled transfer waits for its results, and would keep the group from exiting
            self._has_ended = True
            for result in self._pending.values():
                result.cancel()

    async def _exchange(self, all_clients: Sequence["RankClient"]) -> None:
        async with rpc.Dialer(self._credentials).channel(self.process.address) as channel:
            stream = RankStub(channel).Control(metadata=self._credentials.metadata)

            async def write() -> None:
                while True:
                    await stream.write(await self._commands.get())

            async def watch() -> None:
                await self.watchdog.expired()
                raise self._error(
                    f"has been silent for {self.watchdog.seconds:g} s: it is frozen or cut off."
                )

            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(write())
                    tasks.create_task(watch())
                    while isinstance(result := await stream.read(), RankResult):
                        self._receive(result, all_clients)
                    raise EOFError
            except* (grpc.aio.AioRpcError, asyncio.InvalidStateError, EOFError):
                cause = f"cannot be reached at {self.process.address}"
                with suppress(TimeoutError):
                    cause = await within(0.3, self.process.wait())
                raise self._error(f"{cause}.") from None

    def _receive(self, result: RankResult, all_clients: Sequence["RankClient"]) -> None:
        self.watchdog.feed()
        if result.HasField("store_entry"):
            for client in all_clients:
                client.send(RankCommand(store_entry=result.store_entry))
        if result.HasField("failure"):
            raise self._error(f"failed: {result.failure}")
        if (future := self._pending.pop(result.id, None)) and not future.done():
            future.set_result(result)

    def _error(self, what: str) -> KvbatonError:
        return KvbatonError(f"{self.name} {what}", Code.UNAVAILABLE)
