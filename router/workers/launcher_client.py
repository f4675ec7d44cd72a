"""A router's client of the `kvbaton serve` that started it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.protos.v1.launcher_pb2 import MeshState, WatchRequest
from kvbaton.protos.v1.launcher_pb2_grpc import LauncherStub
from kvbaton.protos.v1.router_pb2 import Rollout, ScaleRequest, UpdateRequest

ANSWER_SECONDS = 25  # less than a client waits, so that the client gets our explanation


class LauncherClient:
    def __init__(self, channel: grpc.aio.Channel, address: str, dialer: rpc.Dialer) -> None:
        self._stub, self._address, self._metadata = LauncherStub(channel), address, dialer.metadata

    async def watch(self) -> AsyncIterator[MeshState]:
        while True:
            with suppress(grpc.aio.AioRpcError):
                async for state in self._stub.Watch(WatchRequest(), metadata=self._metadata):
                    yield state
            await asyncio.sleep(1)

    async def forward(self, request: ScaleRequest | UpdateRequest) -> Rollout:
        try:
            if isinstance(request, ScaleRequest):
                return await self._stub.Scale(request, metadata=self._metadata, timeout=ANSWER_SECONDS)
            return await self._stub.Update(request, metadata=self._metadata, timeout=ANSWER_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                slow = "An update first fetches the model's small files, so the hub may be slow. Try again."
                message = f"`kvbaton serve` did not answer in {ANSWER_SECONDS} s. {slow}"
                raise KvbatonError(message, Code.DEADLINE_EXCEEDED) from None
            if rpc.is_connection_lost(error):
                raise KvbatonError(
                    "`kvbaton serve` does not answer. See its log.", Code.UNAVAILABLE
                ) from None
            raise rpc.error_from(error, self._address) from None


@asynccontextmanager
async def open_launcher(address: str | None, dialer: rpc.Dialer) -> AsyncIterator[LauncherClient | None]:
    if address is None:
        yield None
        return
    async with dialer.channel(address) as channel:
        yield LauncherClient(channel, address, dialer)
