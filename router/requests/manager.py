"""Runs a request from its arrival to its last event. `_run` is the outline of a request's life."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from kvbaton.common.errors import Code, KvbatonError, crashes_routers_error, excerpt, stopping
from kvbaton.common.limits import MAX_ISOLATED_CRASHES
from kvbaton.common.request_log import PHASES, RequestLine
from kvbaton.common.tracing import start_span
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.router.requests.admission import Admission
from kvbaton.router.requests.caller import Caller
from kvbaton.router.requests.dispatcher import Dispatcher
from kvbaton.router.requests.group_crashes import crashes_groups_error
from kvbaton.router.requests.journal import Journal
from kvbaton.router.requests.key_limits import KeyLimits
from kvbaton.router.requests.metrics import RequestMetrics
from kvbaton.router.requests.queue import QueueEntry, QueueLimit
from kvbaton.router.requests.records import whole_record
from kvbaton.router.requests.request import RouterRequest, cancelled, request_key, superseded
from kvbaton.router.requests.router_crashes import Isolation
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.requests.validation import check_request_id

Send = Callable[[pb.Event], Awaitable[None]]
_Admit = Callable[[RequestTimes], Awaitable[RouterRequest]]


class RequestManager:
    def __init__(
        self,
        router_id: str,
        queue: QueueLimit,
        key_limits: Mapping[str, KeyLimits],
        admission: Admission,
        journal: Journal,
        dispatcher: Dispatcher,
        metrics: RequestMetrics,
        other_routers: Callable[[], Sequence[pb.RouterStatus]],
        clock: Callable[[], float],
    ) -> None:
        self.queue, self.admission, self._journal, self._dispatcher = queue, admission, journal, dispatcher
        self._metrics, self._other_routers, self._clock = metrics, other_routers, clock
        self._router_id, self._key_limits, self.isolation = router_id, key_limits, Isolation(journal)
        self.draining = False  # it then refuses new requests
        self._stopping = False
        self.requests: dict[str, RouterRequest] = {}  # those in progress, by key
        metrics.running.set_function(lambda: len(self.requests))
        metrics.queued.set_function(lambda: len(queue))
        for limits in key_limits.values():
            metrics.add_key(limits)

    async def generate(self, call: pb.GenerateRequest, caller: Caller, send: Send) -> None:
        async def admit(times: RequestTimes) -> RouterRequest:
            if self.draining:
                raise stopping()
            request = await self.admission.admit(caller.tenant, call, times)
            if request.key in self.requests or self._journal.is_tracking(request.key):
                raise _id_is_taken(request)
            return request

        with self._logged(call.request_id, "Generate", caller) as line:
            await self._run(admit, send, QueueEntry.of(caller.tenant, call.sampling), call, caller, line)

    async def resume(
        self, call: pb.ResumeRequest, caller: Caller, send: Send, isolated: bool = False
    ) -> None:
        async def admit(times: RequestTimes) -> RouterRequest:
            record = await self._record_to_resume(call, entry)
            key = request_key(caller.tenant, call.request_id)
            if not isolated and await self._journal.count_router_crashes(key) >= MAX_ISOLATED_CRASHES:
                raise crashes_routers_error()
            request = await self.admission.admit_resumed(caller.tenant, call, record, times)
            if earlier := self.requests.get(request.key):
                if call.epoch and earlier.epoch >= request.epoch:
                    raise superseded()
                request.epoch = max(request.epoch, earlier.epoch + 1)
                earlier.end_as_superseded()
                self._dispatcher.remove(earlier)
            return request

        entry = QueueEntry.of(caller.tenant, call.request.sampling)
        with self._logged(call.request_id, "Resume", caller) as line:
            await self._run(admit, send, entry, call.request, caller, line, resuming=True)

    async def cancel(self, request_id: str, tenant: str) -> None:
        key = request_key(tenant, check_request_id(request_id))
        if request := self.requests.get(key):
            request.cancel()
            self._dispatcher.remove(request)
        else:
            await self.record(request_id, tenant)  # raises if there is no such request
        await self._journal.cancel(key)

    async def record(self, request_id: str, tenant: str) -> pb.RequestRecord:
        key = request_key(tenant, check_request_id(request_id))
        if record := await self._journal.read(key):
            return record
        if request := self.requests.get(key):
            return whole_record(request)
        message = f"No request has the id {excerpt(request_id)}. A request is kept {self._journal.retention}."
        raise KvbatonError(message, Code.NOT_FOUND, "request_id")

    async def tokenize(self, call: pb.TokenizeRequest, tenant: str) -> pb.TokenizeResponse:
        with self.queue.enter(QueueEntry(tenant)):
            return await self.admission.preparer.tokenize(tenant, call)

    def end_all(self) -> None:
        """For a mesh that is stopping. Each caller gets an error after its tokens so far."""
        self._stopping = True
        for request in list(self.requests.values()):
            request.end_early(pb.REQUEST_STATE_FAILED, stopping())
            self._dispatcher.remove(request)

    @contextmanager
    def _logged(self, request_id: str, method: str, caller: Caller) -> Iterator[RequestLine]:
        key, started = self._key_limits[caller.tenant].name, self._clock()
        line = RequestLine(request_id, f"/kvbaton.v1.Router/{method}", caller.request_id, key)
        try:
            yield line
        except KvbatonError as error:
            line.set_error(error)
            raise
        except Exception:
            line.set_error(KvbatonError("The router failed.", Code.INTERNAL))
            raise
        except BaseException:
            line.set_disconnected()
            raise
        finally:
            line.write(self._clock() - started, logging.DEBUG if caller.writes_log else logging.INFO)

    async def _run(
        self,
        admit: _Admit,
        send: Send,
        entry: QueueEntry,
        call: pb.GenerateRequest,
        caller: Caller,
        line: RequestLine,
        resuming: bool = False,
    ) -> None:
        times = RequestTimes(self._clock, self._clock(), "failover" if resuming else "queue")
        span = start_span("resume" if resuming else "generate", call.traceparent)
        request, accepted, limits = None, False, self._key_limits[entry.tenant]
        try:
            # The limits come first, so that a refusal costs little.
            with limits.enter(entry, resuming), self.queue.enter(entry, resuming) as leave_queue:
                request = await admit(times)
                if self._stopping:
                    raise stopping()
                self.requests[request.key], request.span = request, span
                if not (accepted := await self._journal.claim(request)):
                    raise superseded() if resuming else _id_is_taken(request)
                request.share_ahead = self.queue.share_ahead_of(entry)
                limits.charge(len(request.prompt))
                request.on_new_token = partial(limits.charge, 1)
                self._dispatcher.add(request)
                if caller.wants_progress:
                    request.report_progress(self._router_id)
                async for event in request.events([router.address for router in self._other_routers()]):
                    if event.token_ids:
                        leave_queue()
                    await send(event)
        finally:
            if request:
                self._release(request)
            if request and accepted:
                self._metrics.on_ended(request, limits.name)
                line.id, line.progress = request.id, [progress := request.progress()]
                _end_span(request, progress.timings)
            else:
                self._metrics.on_refused(limits.name)
                span.end("refused")

    def _release(self, request: RouterRequest) -> None:
        request.end_early(pb.REQUEST_STATE_DISCONNECTED, KvbatonError("The caller left.", Code.CANCELLED))
        self._dispatcher.remove(request)
        if self.requests.get(request.key) is request:  # a Resume may have replaced it
            del self.requests[request.key]

    async def _record_to_resume(self, call: pb.ResumeRequest, entry: QueueEntry) -> pb.RequestRecord | None:
        """None if no record can be had, but the call has the original request."""
        try:
            record = await self.record(call.request_id, entry.tenant)
        except KvbatonError as error:
            if error.code is Code.INVALID_ARGUMENT or not call.HasField("request"):
                raise
            if error.code is Code.NOT_FOUND and self._journal.enabled:
                # No router ever accepted it, so it gets no more room than a new one.
                self.queue.check_size(entry)
                self._key_limits[entry.tenant].check(entry)
            return None
        if record.state == pb.REQUEST_STATE_CANCELLED:
            raise cancelled()
        if record.isolated_crashes >= MAX_ISOLATED_CRASHES:
            raise crashes_groups_error()
        return record


def _end_span(request: RouterRequest, timings: pb.Timings) -> None:
    request.span.end(
        "failed" if request.outcome == "failed" else "",
        request_id=request.id,
        outcome=request.outcome,
        prompt_tokens=len(request.prompt),
        cached_tokens=request.cached_tokens,
        completion_tokens=request.completion_tokens,
        **{f"{phase}_seconds": getattr(timings, phase) for phase in PHASES},
    )


def _id_is_taken(request: RouterRequest) -> KvbatonError:
    message = f"A request has the id {request.id}. Resume it, or choose another id."
    return KvbatonError(message, Code.ALREADY_EXISTS, "request_id")
