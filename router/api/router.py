"""The Router service. router.proto is its contract."""

import functools
import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

from kvbaton.common import limits, rpc
from kvbaton.common.credentials import Authenticator
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.request_log import GATEWAY_HEADER, gateway_proof
from kvbaton.common.sampling import check_token_ids
from kvbaton.common.watchdog import within
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.router.api.streams import OpenStreams
from kvbaton.router.requests.caller import Caller
from kvbaton.router.requests.manager import RequestManager, Send

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


def _handler(
    method: Callable[["RouterService", _Request, rpc.Context], Awaitable[_Response]],
) -> Callable[["RouterService", _Request, rpc.Context], Coroutine[Any, Any, _Response]]:
    """Sends the call's `x-request-id`, and turns a `KvbatonError` into its gRPC status."""

    @functools.wraps(method)
    async def handle(service: "RouterService", request: _Request, context: rpc.Context) -> _Response:
        await _send_request_id(context, getattr(request, "request_id", ""))
        try:
            return await method(service, request, context)
        except KvbatonError as error:
            await rpc.abort(context, error)

    return handle


class RouterService:
    def __init__(
        self,
        manager: RequestManager,
        authenticator: Authenticator,
        status: Callable[[], Awaitable[pb.StatusResponse]],
        mesh_token: str | None,
    ) -> None:
        self.manager, self._authenticator, self._status = manager, authenticator, status
        self.streams = OpenStreams()
        self._gateway_proof = gateway_proof(mesh_token) if mesh_token else None

    def tenant(self, context: rpc.Context) -> str:
        return self._authenticator.authenticate(_header(context, "authorization"))

    def caller(self, context: rpc.Context) -> Caller:
        given, proof = _header(context, GATEWAY_HEADER) or "", self._gateway_proof
        is_proven = bool(given) and (proof is None or hmac.compare_digest(given.encode(), proof.encode()))
        return Caller(self.tenant(context), _header(context, "x-request-id") or "", bool(given), is_proven)

    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:
        request.request_id = request.request_id or secrets.token_hex(16)
        request.traceparent = request.traceparent or _header(context, "traceparent") or ""
        async with self._stream(request.request_id, context) as (caller, send):
            await self.manager.generate(request, caller, send)

    async def Resume(self, request: pb.ResumeRequest, context: rpc.Context) -> None:
        async with self._stream(request.request_id, context) as (caller, send):
            await self.manager.resume(request, caller, send, bool(_header(context, rpc.ISOLATE_HEADER)))

    @_handler
    async def Cancel(self, request: pb.CancelRequest, context: rpc.Context) -> pb.CancelResponse:
        await self.manager.cancel(request.request_id, self.tenant(context))
        return pb.CancelResponse()

    @_handler
    async def GetRequest(self, request: pb.GetRequestRequest, context: rpc.Context) -> pb.RequestRecord:
        return await self.manager.record(request.request_id, self.tenant(context))

    @_handler
    async def Tokenize(self, request: pb.TokenizeRequest, context: rpc.Context) -> pb.TokenizeResponse:
        return await self.manager.tokenize(request, self.tenant(context))

    @_handler
    async def Detokenize(self, request: pb.DetokenizeRequest, _: rpc.Context) -> pb.DetokenizeResponse:
        tokenizer = self.manager.admission.tokenizer
        if len(request.token_ids) > tokenizer.max_model_len:
            raise KvbatonError(f"Give at most {tokenizer.max_model_len} tokens at a time.", param="token_ids")
        check_token_ids("token_ids", request.token_ids, tokenizer.vocabulary)
        return pb.DetokenizeResponse(text=tokenizer.decode(request.token_ids[:], special=True))

    @_handler
    async def Status(self, request: pb.StatusRequest, _: rpc.Context) -> pb.StatusResponse:
        return await self._status()

    @asynccontextmanager
    async def _stream(self, request_id: str, context: rpc.Context) -> AsyncIterator[tuple[Caller, Send]]:
        """Does for a streaming call what `_handler` does. An isolated one first waits for its turn."""

        async def send(event: pb.Event) -> None:
            await _write(context, event)
            if end_turn and event.token_ids:
                end_turn()

        try:
            caller, isolated = self.caller(context), _header(context, rpc.ISOLATE_HEADER)
            async with (
                self.streams.track(context),
                self.manager.isolation.turn(caller.tenant, request_id)
                if isolated
                else nullcontext() as end_turn,
            ):
                await _send_request_id(context, request_id)
                yield caller, send
        except KvbatonError as error:
            await rpc.abort(context, error)


async def _send_request_id(context: rpc.Context, request_id: str) -> None:
    is_valid = limits.REQUEST_ID.fullmatch(request_id)
    await context.send_initial_metadata(
        (("x-request-id", request_id if is_valid else secrets.token_hex(16)),)
    )


def _header(context: rpc.Context, name: str) -> str | None:
    headers: dict[str, Any] = dict(context.invocation_metadata() or ())
    return headers.get(name)


async def _write(context: rpc.Context, event: pb.Event) -> None:
    try:
        await within(limits.SLOW_READER_SECONDS, context.write(event))
    except TimeoutError:
        unread = f"The stream lay unread for {limits.SLOW_READER_SECONDS} s. Resume it."
        raise KvbatonError(unread, Code.DEADLINE_EXCEEDED) from None
