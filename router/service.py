"""The Router service. router.proto is its contract."""

import asyncio
import functools
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.job import Job, check_token_ids
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RouterSettings
from kvbaton.common.store import Store
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE
from kvbaton.router.answer import Answer
from kvbaton.router.fleet import Fleet
from kvbaton.router.flight import Flight
from kvbaton.router.journal import Journal
from kvbaton.router.metrics import RouterMetrics
from kvbaton.router.tokenizer import Tokenizer

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


def _handler(
    method: Callable[["Router", _Request, rpc.Context], Awaitable[_Response]],
) -> Callable[["Router", _Request, rpc.Context], Coroutine[Any, Any, _Response]]:
    @functools.wraps(method)
    async def handle(router: "Router", request: _Request, context: rpc.Context) -> _Response:
        try:
            return await method(router, request, context)
        except KvbatonError as error:
            await rpc.abort(context, error)

    return handle


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        files: ModelFiles,
        fleet: Fleet,
        store: Store | None,
        me: pb.RouterStatus,
    ) -> None:
        self._settings, self._fleet, self._store, self._me = settings, fleet, store, me
        self._model = settings.served_model_name or settings.model
        self._vocabulary = files.config.vocabulary
        self._context = files.config.context_within(settings.max_model_len)
        self._tokenizer = Tokenizer(files, self._context)
        self._flights: dict[str, Flight] = {}
        self.journal = Journal(store, settings.journal_ttl)
        self.metrics = RouterMetrics()
        self.metrics.running.set_function(lambda: len(self._flights))

    @_handler
    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:
        arrived_at = time.monotonic()
        try:
            flight = self._launch(await asyncio.to_thread(self._admit, request, self._context_now()))
        except KvbatonError:
            self.metrics.requests.labels("refused").inc()
            raise
        answer = flight.answer
        try:
            async for event in answer.events():
                await context.write(event)
        finally:
            answer.cut_short(pb.REQUEST_STATE_DISCONNECTED, KvbatonError("The caller left.", Code.CANCELLED))
            flight.close()
            del self._flights[answer.request_id]
            self._me.running = len(self._flights)
            self.metrics.ended(answer, arrived_at)

    @_handler
    async def Cancel(self, request: pb.CancelRequest, _: rpc.Context) -> pb.CancelResponse:
        if flight := self._flights.get(request.request_id):
            error = KvbatonError("The request was cancelled.", Code.CANCELLED)
            flight.answer.cut_short(pb.REQUEST_STATE_CANCELLED, error)
            flight.close()
        else:
            await self.journal.cancel(await self._record(request.request_id))
        return pb.CancelResponse()

    @_handler
    async def GetRequest(self, request: pb.GetRequestRequest, _: rpc.Context) -> pb.RequestRecord:
        flight = self._flights.get(request.request_id)
        return flight.answer.record() if flight else await self._record(request.request_id)

    @_handler
    async def Tokenize(self, request: pb.TokenizeRequest, _: rpc.Context) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await asyncio.to_thread(self._tokenizer.encode, request))

    @_handler
    async def Detokenize(self, request: pb.DetokenizeRequest, _: rpc.Context) -> pb.DetokenizeResponse:
        if len(request.token_ids) > self._context:
            raise KvbatonError(f"Give at most {self._context} tokens at a time.", param="token_ids")
        check_token_ids("token_ids", request.token_ids, self._vocabulary)
        return pb.DetokenizeResponse(text=self._tokenizer.decode(request.token_ids, special=True))

    @_handler
    async def Status(self, request: pb.StatusRequest, _: rpc.Context) -> pb.StatusResponse:
        status = pb.StatusResponse(model=self._model, routers=[self._me], redis="none")
        if self._store:
            if self._store.reachable:  # else /health would wait for a frozen Redis at every probe
                with suppress(KvbatonError):
                    status.routers.extend(r for r in await self._store.routers() if r.id != self._me.id)
            status.redis = "connected" if self._store.reachable else "unreachable"
        status.groups.extend(self._fleet.status())
        status.ready, status.max_model_len = bool(self._fleet.usable(ROLE_DECODE)), self._context_now()
        return status

    def _context_now(self) -> int:
        """What can never fit a pool is refused like what does not fit the model."""
        pools = [group.info.max_tokens for group in self._fleet.usable(ROLE_DECODE)]
        return min(self._context, max(pools, default=self._context))

    def _admit(self, request: pb.GenerateRequest, context: int) -> Answer:
        """Validates and tokenizes. It runs on a thread, so that a long prompt pauses no stream."""
        if request.model and request.model != self._model:
            message = f"The model {excerpt(request.model)} does not exist. This mesh serves {self._model}."
            raise KvbatonError(message, Code.NOT_FOUND, "model")
        if not re.fullmatch(r"[A-Za-z0-9_.:-]{0,128}", request.request_id):
            raise KvbatonError("request_id may have up to 128 letters, digits and _.:-", param="request_id")
        if request.WhichOneof("prompt") is None:
            raise KvbatonError("The request has no prompt. Set text, chat or tokens.", param="prompt")
        job = Job.validated(
            secrets.randbits(64),
            self._tokenizer.encode(request),
            request.sampling,
            vocabulary=self._vocabulary,
            context=context,
            eos=self._tokenizer.eos_ids,
        )
        continued = () if request.HasField("chat") else job.prompt
        return Answer(request.request_id or secrets.token_hex(16), job, self._tokenizer.decode, continued)

    def _launch(self, answer: Answer) -> Flight:
        if answer.request_id in self._flights:
            raise KvbatonError(f"Request {answer.request_id} is running.", Code.ALREADY_EXISTS, "request_id")
        flight = Flight(answer, self._fleet, self._settings)
        flight.start()
        self._flights[answer.request_id] = flight
        self._me.running = len(self._flights)
        self.journal.open(answer)
        return flight

    async def _record(self, request_id: str) -> pb.RequestRecord:
        if record := await self.journal.read(request_id):
            return record
        kept = f"for {self._settings.journal_ttl} s" if self._store else "only while it runs, without Redis"
        message = f"No request has the id {excerpt(request_id)}. A request is kept {kept}."
        raise KvbatonError(message, Code.NOT_FOUND, "request_id")
