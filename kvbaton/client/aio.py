"""The asyncio client."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from kvbaton.client import messages
from kvbaton.client.messages import DEFAULT_ADDRESS, Completion, Event, Options, Prompt
from kvbaton.common import rpc
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.router_pb2_grpc import RouterStub


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, timeout: float = 30.0) -> None:
        self.address, self._timeout = address, timeout
        self._channel = rpc.channel(address)
        self._router = RouterStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return Completion.of([event async for event in self.stream(prompt, **options)])

    async def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Event]:
        call = self._router.Generate(messages.generate_request(prompt, options))
        try:
            first = None
            while isinstance(event := await call.read(), pb.Event):
                first = first or event
                yield Event.of(event, first)
        except grpc.aio.AioRpcError as error:
            raise rpc.error_from(error, self.address) from None
        finally:
            call.cancel()

    async def cancel(self, request_id: str) -> None:
        await self._call(self._router.Cancel, pb.CancelRequest(request_id=request_id))

    async def get_request(self, request_id: str) -> dict[str, Any]:
        return messages.record_json(
            await self._call(self._router.GetRequest, pb.GetRequestRequest(request_id=request_id))
        )

    async def tokenize(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        return list((await self._call(self._router.Tokenize, messages.tokenize_request(prompt))).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((await self._call(self._router.Detokenize, messages.detokenize_request(token_ids))).text)

    async def status(self) -> dict[str, Any]:
        return messages.status_json(await self._call(self._router.Status, pb.StatusRequest()))

    async def _call(self, method: Any, request: object) -> Any:
        try:
            return await method(request, timeout=self._timeout)
        except grpc.aio.AioRpcError as error:
            raise rpc.error_from(error, self.address) from None
