"""The client's state for one request, with which it can resume the request on another router.

The blocking and the asyncio client share this logic, and do the reading and sleeping themselves.
"""

import secrets
import time
from typing import Any, Self

import grpc

from kvbaton.client.messages import Event, Options, Prompt
from kvbaton.client.requests import generate_request
from kvbaton.client.routers import Routers
from kvbaton.common import rpc
from kvbaton.common.credentials import Metadata
from kvbaton.common.errors import Code, KvbatonError, crashes_routers_error
from kvbaton.common.limits import ISOLATED_TURN_SECONDS, MAX_ISOLATED_CRASHES
from kvbaton.protos.v1 import router_pb2 as pb

RETRY_SECONDS = 30  # how long to keep retrying while no router answers
BACKOFF_SECONDS = 0.1  # the delay after every known router has failed once
ISOLATE_AFTER = 2  # lost routers with no token between. router.proto says what follows.
MAX_ROUTERS_LOST = 8  # with no token between, whoever was the cause


class ResumableRequest:
    def __init__(self, routers: Routers, metadata: Metadata, timeout: float | None = None) -> None:
        self._routers, self._metadata = routers, metadata
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._request = pb.GenerateRequest()  # empty if only its id is known
        self._resume = pb.ResumeRequest()
        self._first_event: pb.Event | None = None
        self._resuming = self._awaiting_first_event = False
        self._address = ""
        self._failures, self._failing_since = 0, 0.0
        self._routers_lost = 0  # since its last token, of those that had begun to work on it
        self._lost_in_turn, self._turn_ends = 0, 0.0  # those of them that were lost in its isolated turn
        self.finished = False

    @classmethod
    def new(cls, routers: Routers, metadata: Metadata, prompt: Prompt, options: Options) -> Self:
        self = cls(routers, metadata, options.pop("timeout", None))
        self._request = generate_request(prompt, options)
        # The client picks the id, so it can resume even if the router dies before sending the first event.
        request_id = self._request.request_id or secrets.token_hex(16)
        self._resume.request_id = self._request.request_id = request_id
        return self

    @classmethod
    def by_id(cls, routers: Routers, metadata: Metadata, request_id: str) -> "ResumableRequest":
        self = cls(routers, metadata)
        self._resume.request_id, self._resuming = request_id, True
        return self

    def call(self) -> Any:
        self._address, self._awaiting_first_event = self._routers.current, True
        timeout = self._deadline and self._deadline - time.monotonic()
        if self._resuming and self._request.request_id:
            self._resume.request.CopyFrom(self._request)
        request = self._resume if self._resuming else self._request
        isolated = self._routers_lost >= ISOLATE_AFTER
        # An echo can be so large that it needs the flow control of a call of its own.
        may_relay = not (isolated or self._request.sampling.echo)
        metadata = (*self._metadata, (rpc.ISOLATE_HEADER, "1")) if isolated else self._metadata
        return self._routers.stream(self._address, request, metadata, timeout, may_relay)

    def on_event(self, event: pb.Event) -> bool:
        """Records an event. False for the first after a failover, which the caller must not get."""
        resume = self._resume
        if self._awaiting_first_event:
            self._awaiting_first_event, self._resuming, self._failures = False, True, 0
            self._routers.set_discovered(event.routers)
            resume.epoch, self._turn_ends = event.epoch, time.monotonic() + ISOLATED_TURN_SECONDS
            if self._first_event:
                return False
            self._first_event = event
            self._request.sampling.seed = event.seed
        while len(resume.received) <= event.choice:
            resume.received.add()
        resume.received[event.choice].ids.extend(event.token_ids)
        resume.weights = resume.weights or event.weights
        self.finished = event.HasField("usage")
        if event.token_ids or event.finish_reason:
            self._routers_lost = self._lost_in_turn = 0
        return True

    def convert(self, event: pb.Event) -> Event:
        return Event.of(event, self._first_event or event)

    def retry_delay(self, error: Any) -> float:
        """Seconds to wait before the next call. Raises the caller's error if there is to be no retry."""
        if self._failures and not self._resuming and error.code() is grpc.StatusCode.ALREADY_EXISTS:
            self._resuming = True  # the router that failed had accepted it after all
            return 0
        routers, now = self._routers, time.monotonic()
        if routers.closed:
            raise KvbatonError("The client was closed.", Code.CANCELLED) from None
        self._failing_since = self._failing_since if self._failures else now
        self._failures += 1
        had_begun = bool(error.initial_metadata())  # the router sends that as it begins on a call
        routers.ever_reached |= had_begun
        all_tried = self._failures % len(routers.known) == 0
        give_up = (all_tried and not routers.ever_reached) or now - self._failing_since > RETRY_SECONDS
        if self._first_event and not give_up and error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
            return 5 * BACKOFF_SECONDS  # the request is partly streamed, so wait for room instead of failing
        if give_up or not rpc.is_connection_lost(error):
            raise rpc.error_from(error, self._address) from None
        routers.fail_over_from(self._address)
        if had_begun and not rpc.was_stopped(error):
            self._count_lost_router()
        if self._awaiting_first_event and self._resume.epoch:
            self._resume.epoch += 1  # the lost router may have raised it before it could tell us
        return BACKOFF_SECONDS if all_tried else 0

    def _count_lost_router(self) -> None:
        """Raises if this request seems to be what crashes them."""
        in_turn = self._awaiting_first_event or time.monotonic() < self._turn_ends
        self._lost_in_turn += in_turn and self._routers_lost >= ISOLATE_AFTER
        self._routers_lost += 1
        if self._lost_in_turn >= MAX_ISOLATED_CRASHES or self._routers_lost >= MAX_ROUTERS_LOST:
            raise crashes_routers_error() from None
