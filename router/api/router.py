"""The Router service. router.proto is its contract."""

import asyncio
import functools
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from kvbaton.common import limits, rpc
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.job import check_token_ids
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import log
from kvbaton.common.settings import RouterSettings
from kvbaton.common.store import RedisStore
from kvbaton.common.tracing import start_span
from kvbaton.common.watchdog import within
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.router.requests.admission import Admission, check_request_id
from kvbaton.router.requests.dispatcher import Flight
from kvbaton.router.requests.journal import Journal
from kvbaton.router.requests.metrics import PHASES, RouterMetrics
from kvbaton.router.requests.request import Answer, request_key, superseded
from kvbaton.router.scaling.advisor import Advisor
from kvbaton.router.workers.registry import WorkerRegistry

Send = Callable[[pb.Event], Awaitable[None]]
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


def _handler(
    method: Callable[["Router", _Request, rpc.Context], Awaitable[_Response]],
) -> Callable[["Router", _Request, rpc.Context], Coroutine[Any, Any, _Response]]:
    @functools.wraps(method)
    async def handle(router: "Router", request: _Request, context: rpc.Context) -> _Response:
        if isinstance(request, pb.GenerateRequest):
            request.request_id = request.request_id or secrets.token_hex(16)
            request.traceparent = request.traceparent or _header(context, "traceparent") or ""
        given = limits.REQUEST_ID.fullmatch(getattr(request, "request_id", ""))
        await context.send_initial_metadata((("x-request-id", given[0] if given else secrets.token_hex(16)),))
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
        registry: WorkerRegistry,
        store: RedisStore | None,
        me: pb.RouterStatus,
    ) -> None:
        self._settings, self._fleet, self._store, self._me = settings, registry, store, me
        self._admission = Admission(settings, files, registry)
        self._flights: dict[str, Flight] = {}
        self.lock = settings.authenticator()
        self.journal = Journal(store, settings.journal_ttl)
        self._advisor = advisor = Advisor(settings, registry)
        self.metrics = RouterMetrics(store)
        self.metrics.groups.labels("prefill").set_function(lambda: advisor.prefill().ready)
        self.metrics.groups.labels("decode").set_function(lambda: advisor.decode().ready)
        self.metrics.wanted.labels("prefill").set_function(lambda: advisor.prefill().wanted)
        self.metrics.wanted.labels("decode").set_function(lambda: advisor.decode().wanted)
        self.metrics.running.set_function(lambda: len(self._flights))
        self.metrics.queued.set_function(lambda: len(self._admission.queue))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.journal.run())
            tasks.create_task(self._advisor.run())
            while True:
                self._describe_self()  # for its registration, where the other routers read it
                await asyncio.sleep(1)

    def fleet_changed(self) -> None:
        self._admission.context_now()  # which it remembers
        for flight in self._flights.values():
            flight.replan()

    def owner(self, context: rpc.Context) -> str:
        return self.lock.authenticate(_header(context, "authorization"))

    @_handler
    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:
        await self.generate(request, self.owner(context), functools.partial(_write, context))

    @_handler
    async def Resume(self, request: pb.ResumeRequest, context: rpc.Context) -> None:
        await self.resume(request, self.owner(context), functools.partial(_write, context))

    async def generate(self, request: pb.GenerateRequest, owner: str, send: Send) -> None:
        async def admit() -> Answer:
            answer = await self._admission.new(owner, request)
            if answer.key in self._flights or self.journal.holds(answer.key):
                raise _taken(answer)
            return answer

        await self._stream(admit, send, request.traceparent, resuming=False)

    async def resume(self, request: pb.ResumeRequest, owner: str, send: Send) -> None:
        async def admit() -> Answer:
            record = None
            try:
                record = await self._record(request.request_id, owner)
            except KvbatonError as error:
                if error.code is Code.INVALID_ARGUMENT or not request.HasField("request"):
                    raise
                if error.code is Code.NOT_FOUND and self._store:  # so it may as well be a new request
                    self._admission.check_room()
            if record and record.state == pb.REQUEST_STATE_CANCELLED:
                raise KvbatonError("The request was cancelled.", Code.CANCELLED)
            answer = await self._admission.resumed(owner, request, record)
            if earlier := self._flights.get(answer.key):
                if request.epoch and earlier.answer.epoch >= answer.epoch:
                    raise superseded()
                answer.epoch = max(answer.epoch, earlier.answer.epoch + 1)
                earlier.answer.supersede()
                earlier.close()
            return answer

        await self._stream(admit, send, request.request.traceparent, resuming=True)

    @_handler
    async def Cancel(self, request: pb.CancelRequest, context: rpc.Context) -> pb.CancelResponse:
        key = request_key(self.owner(context), check_request_id(request.request_id))
        if flight := self._flights.get(key):
            flight.answer.cancel()
            flight.close()
        else:
            await self._record(request.request_id, self.owner(context))
        await self.journal.cancel(key)
        return pb.CancelResponse()

    @_handler
    async def GetRequest(self, request: pb.GetRequestRequest, context: rpc.Context) -> pb.RequestRecord:
        return await self._record(request.request_id, self.owner(context))

    @_handler
    async def Tokenize(self, request: pb.TokenizeRequest, _: rpc.Context) -> pb.TokenizeResponse:
        a = self._admission
        with a.ticket():
            ids = await a.off_the_loop(request.ByteSize(), lambda: a.tokenizer.encode(request))
        return pb.TokenizeResponse(token_ids=ids)

    @_handler
    async def Detokenize(self, request: pb.DetokenizeRequest, _: rpc.Context) -> pb.DetokenizeResponse:
        a = self._admission
        if len(request.token_ids) > a.context:
            raise KvbatonError(f"Give at most {a.context} tokens at a time.", param="token_ids")
        check_token_ids("token_ids", request.token_ids, a.vocabulary)
        return pb.DetokenizeResponse(text=a.tokenizer.decode(request.token_ids[:], special=True))

    @_handler
    async def Status(self, request: pb.StatusRequest, _: rpc.Context) -> pb.StatusResponse:
        store = self._store
        if store and store.reachable:
            with suppress(KvbatonError, TimeoutError):  # fresh if Redis is quick, for each router's load
                await within(0.2, self._fleet.find_routers(store))
        return pb.StatusResponse(
            model=self._admission.model,
            max_model_len=self._admission.context_now(),
            ready=bool(self._fleet.decode.ready),
            groups=self._fleet.status(),
            routers=[self._describe_self(), *self._other_routers()],
            redis="none" if store is None else "connected" if store.reachable else "unreachable",
            prefill=self._advisor.prefill(),
            decode=self._advisor.decode(),
        )

    async def _stream(
        self, admit: Callable[[], Awaitable[Answer]], send: Send, traceparent: str, resuming: bool
    ) -> None:
        arrived_at, flight = time.monotonic(), None
        span = start_span("resume" if resuming else "generate", traceparent)
        try:
            with self._admission.ticket(resuming) as ticket:
                answer = await admit()
                answer.clock.arrived, answer.span = arrived_at, span
                flight = self._flights[answer.key] = Flight(answer, self._fleet, self._settings)
                if not await self.journal.claim(answer):
                    raise superseded() if resuming else _taken(answer)
                flight.start()
                async for event in answer.events([router.address for router in self._other_routers()]):
                    if event.token_ids:
                        self._admission.queue.discard(ticket)
                    await send(event)
        finally:
            if flight:
                self._land(flight)
            if flight and flight.started:
                self.metrics.ended(flight)
                _end_span(flight.answer)
            else:
                self.metrics.requests.labels("refused").inc()
                span.end("refused")

    def _land(self, flight: Flight) -> None:
        flight.answer.cut_short(
            pb.REQUEST_STATE_DISCONNECTED, KvbatonError("The caller left.", Code.CANCELLED)
        )
        flight.close()
        log.debug("Request %s: %s", flight.answer.request_id, flight.answer.outcome)
        if self._flights.get(flight.answer.key) is flight:
            del self._flights[flight.answer.key]

    def _describe_self(self) -> pb.RouterStatus:
        self._me.running, self._me.queued = len(self._flights), len(self._admission.queue)
        self.metrics.describe(self._me)
        return self._me

    def _other_routers(self) -> list[pb.RouterStatus]:
        """One that has our own address is our dead predecessor."""
        return [router for router in self._fleet.routers if router.address != self._me.address]

    async def _record(self, request_id: str, owner: str) -> pb.RequestRecord:
        key = request_key(owner, check_request_id(request_id))
        record = await self.journal.read(key)
        if record := record or (self._flights[key].answer.record() if key in self._flights else None):
            return record
        kept = f"for {self._settings.journal_ttl} s" if self._store else "only while it runs, without Redis"
        message = f"No request has the id {excerpt(request_id)}. A request is kept {kept}."
        raise KvbatonError(message, Code.NOT_FOUND, "request_id")


def _header(context: rpc.Context, name: str) -> str | None:
    shown: dict[str, Any] = dict(context.invocation_metadata() or ())
    return shown.get(name)


def _end_span(answer: Answer) -> None:
    timings = answer.clock.timings() if answer.outcome == "finished" and answer.epoch == 1 else None
    answer.span.end(
        "failed" if answer.outcome == "failed" else "",
        request_id=answer.request_id,
        outcome=answer.outcome,
        prompt_tokens=len(answer.job.prompt),
        cached_tokens=answer.cached_tokens,
        completion_tokens=answer.completion_tokens,
        **{f"{phase}_seconds": getattr(timings, phase) for phase in PHASES if timings},
    )


async def _write(context: rpc.Context, event: pb.Event) -> None:
    try:
        await within(limits.READER_SECONDS, context.write(event))
    except TimeoutError:
        unread = f"The stream lay unread for {limits.READER_SECONDS} s. Resume it."
        raise KvbatonError(unread, Code.DEADLINE_EXCEEDED) from None


def _taken(answer: Answer) -> KvbatonError:
    message = f"A request has the id {answer.request_id}. Resume it, or choose another id."
    return KvbatonError(message, Code.ALREADY_EXISTS, "request_id")
