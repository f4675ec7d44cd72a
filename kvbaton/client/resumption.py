"""One request as its caller sees it, across as many routers as it takes. Both clients share this."""

import secrets
import time
from typing import Any

import grpc

from kvbaton.client.messages import Event, Options, Prompt
from kvbaton.client.requests import generate_request
from kvbaton.client.routers import Routers
from kvbaton.common import rpc
from kvbaton.common.credentials import Metadata
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.protos.v1 import router_pb2 as pb

PATIENCE_SECONDS = 30  # for a router to come back
PAUSE_SECONDS = 0.1  # once every known router has failed


class Resumption:
    def __init__(self, routers: Routers, metadata: Metadata, timeout: float | None = None) -> None:
        self._routers, self._metadata = routers, metadata
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._resume = pb.ResumeRequest()
        self._first: pb.Event | None = None
        self._resuming = self._opening = False
        self._address = ""
        self._failures, self._failing_since = 0, 0.0
        self.finished = False

    @classmethod
    def generating(
        cls, routers: Routers, metadata: Metadata, prompt: Prompt, options: Options
    ) -> "Resumption":
        self = cls(routers, metadata, options.pop("timeout", None))
        self._resume.request.CopyFrom(generate_request(prompt, options))
        # Ours, so that a router which dies before its first event leaves nothing that we cannot name.
        request_id = self._resume.request.request_id or secrets.token_hex(16)
        self._resume.request_id = self._resume.request.request_id = request_id
        return self

    @classmethod
    def by_id(cls, routers: Routers, metadata: Metadata, request_id: str) -> "Resumption":
        self = cls(routers, metadata)
        self._resume.request_id, self._resuming = request_id, True
        return self

    def call(self) -> Any:
        self._address, self._opening = self._routers.current, True
        timeout = self._deadline and self._deadline - time.monotonic()
        request = self._resume if self._resuming else self._resume.request
        return self._routers.stream(self._address, request, self._metadata, timeout)

    def note(self, event: pb.Event) -> Event | None:
        """What to show the caller: a later call's opening event is none of its business."""
        resume = self._resume
        if self._opening:
            self._opening, self._resuming, self._failures = False, True, 0
            self._routers.learn(event.routers)
            resume.epoch = event.epoch
            if self._first:
                return None
            self._first = event
            if resume.HasField("request"):
                resume.request.sampling.seed = event.seed
        while len(resume.received) <= event.choice:
            resume.received.add()
        resume.received[event.choice].ids.extend(event.token_ids)
        resume.weights = resume.weights or event.weights
        self.finished = event.HasField("usage")
        return Event.of(event, self._first or event)

    def pause_after(self, error: Any) -> float:
        """Seconds to wait before the next call; or it raises what the caller is to see."""
        if self._failures and not self._resuming and error.code() is grpc.StatusCode.ALREADY_EXISTS:
            self._resuming = True  # the router that failed had accepted it after all
            return 0
        routers, now = self._routers, time.monotonic()
        if routers.closed:
            raise KvbatonError("The client was closed.", Code.CANCELLED) from None
        self._failing_since = self._failing_since if self._failures else now
        self._failures += 1
        all_tried = self._failures % len(routers.known) == 0
        hopeless = (all_tried and not routers.reached) or now - self._failing_since > PATIENCE_SECONDS
        if self._first and not hopeless and error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
            return 5 * PAUSE_SECONDS  # it was admitted once, and its caller is in mid-stream
        if hopeless or not rpc.lost_peer(error):
            raise rpc.error_from(error, self._address) from None
        routers.move_on_from(self._address)
        if self._opening and self._resume.epoch:
            self._resume.epoch += 1
        return PAUSE_SECONDS if all_tried else 0
