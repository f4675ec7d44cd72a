"""The asyncio client."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self, Unpack

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.client import messages, requests
from kvbaton.client.messages import DEFAULT_ADDRESS, ChatOptions, Completion, Event, Json, Options, Prompt
from kvbaton.client.resumable import ResumableRequest
from kvbaton.client.routers import Routers, admin_metadata, key_metadata
from kvbaton.common import rpc
from kvbaton.common.credentials import File, Tls
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.router_pb2_grpc import AdminStub, RouterStub


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        timeout: float = 30.0,
        *,
        api_key: str | None = None,
        tls_ca: File = None,
        tls_cert: File = None,
        tls_key: File = None,
        tls_server_name: str | None = None,
        relayed: bool = False,
    ) -> None:
        """With `relayed`, requests share one gRPC stream, which lowers the overhead for each token.

        The router must then have the same kvbaton version as this client.
        """
        self._routers = Routers(
            grpc.aio, address, Tls.read(tls_ca, tls_cert, tls_key, tls_server_name), relayed
        )
        self._timeout, self._metadata = timeout, key_metadata(api_key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for channel in self._routers.close():
            await channel.close()

    def with_key(self, api_key: str | None) -> Self:
        """A client on the same connections that sends another API key."""
        clone = copy.copy(self)
        clone._metadata = key_metadata(api_key)
        return clone

    def add_routers(self, addresses: Sequence[str]) -> None:
        """Adds routers to fail over to, for a caller that knows them before any response lists them."""
        self._routers.set_discovered(addresses)

    async def prefer_first_router(self) -> None:
        """Sends later calls to the first given router again, if that is ready."""
        first = self._routers.known[0]
        if self._routers.current != first:
            with suppress(grpc.aio.AioRpcError):
                stub: Any = HealthStub(self._routers.channel(first))
                health = await stub.Check(HealthCheckRequest(), timeout=self._timeout)
                if health.status == HealthCheckResponse.SERVING:
                    self._routers.current = first

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return Completion.of([event async for event in self.stream(prompt, **options)])

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Event]:
        return self._events(ResumableRequest.new(self._routers, self._metadata, prompt, options))

    def resume(self, request_id: str) -> AsyncGenerator[Event]:
        return self._events(ResumableRequest.by_id(self._routers, self._metadata, request_id))

    async def cancel(self, request_id: str) -> None:
        await self._call(RouterStub, "Cancel", pb.CancelRequest(request_id=request_id))

    async def get_request(self, request_id: str) -> dict[str, Any]:
        request = pb.GetRequestRequest(request_id=request_id)
        return messages.record_json(await self._call(RouterStub, "GetRequest", request))

    async def tokenize(
        self, prompt: str | Sequence[Json], add_special_tokens: bool = True, **options: Unpack[ChatOptions]
    ) -> list[int]:
        request = requests.tokenize_request(prompt, not add_special_tokens, options)
        return list((await self._call(RouterStub, "Tokenize", request)).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((await self._call(RouterStub, "Detokenize", requests.detokenize_request(token_ids))).text)

    async def status(self) -> dict[str, Any]:
        status = await self._call(RouterStub, "Status", pb.StatusRequest())
        self._routers.set_discovered([router.address for router in status.routers[1:]])
        return messages.status_json(status)

    async def ready(self) -> bool:
        health: HealthCheckResponse = await self._call(HealthStub, "Check", HealthCheckRequest())
        return health.status == HealthCheckResponse.SERVING

    async def drain(self, group_id: str) -> None:
        await self._call(AdminStub, "Drain", pb.DrainRequest(group_id=group_id))

    async def scale(self, prefill: int | None = None, decode: int | None = None) -> dict[str, Any]:
        request = requests.scale_request(prefill, decode)
        return messages.rollout_json(await self._call(AdminStub, "Scale", request))

    async def update(self, model: str, revision: str | None = None) -> dict[str, Any]:
        return messages.rollout_json(
            await self._call(AdminStub, "Update", requests.update_request(model, revision))
        )

    async def _events(self, request: ResumableRequest) -> AsyncGenerator[Event]:
        async with aclosing(self._events_with_failover(request)) as stream:
            async for message in stream:
                yield request.convert(message)

    async def _events_with_failover(self, request: ResumableRequest) -> AsyncGenerator[pb.Event]:
        while not request.finished:
            call = request.call()
            try:
                while isinstance(message := await call.read(), pb.Event):
                    if request.on_event(message):
                        yield message
            except grpc.aio.AioRpcError as error:
                if not request.finished:
                    await asyncio.sleep(request.retry_delay(error))
            finally:
                call.cancel()

    def _timeout_of(self, method: str) -> float | None:
        return self._timeout

    async def _call(self, stub: Callable[[Any], object], method: str, request: object) -> Any:
        """Tries each router once."""
        for routers_left in reversed(range(len(self._routers.known))):
            address = self._routers.current
            call = getattr(stub(self._routers.channel(address)), method)
            metadata = self._metadata
            if stub is AdminStub:
                metadata = await asyncio.to_thread(admin_metadata, address, metadata)
            try:
                return await call(request, timeout=self._timeout_of(method), metadata=metadata)
            except grpc.aio.AioRpcError as error:
                if not (routers_left and rpc.is_connection_lost(error)):
                    raise rpc.error_from(error, address) from None
                self._routers.fail_over_from(address)
        raise AssertionError("a client knows at least one router")
