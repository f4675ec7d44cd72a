"""Follows a prompt's progress across routers, so that its log line is complete however it ends."""

import time
from collections.abc import Sequence
from typing import Any

from kvbaton.client.resumable import ResumableRequest
from kvbaton.common.request_log import PHASES, total_seconds
from kvbaton.protos.v1.router_pb2 import Event, Progress, Timings


class TrackedRequest(ResumableRequest):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._earlier = Progress()  # what the calls before the present one add up to
        self._latest = Progress(phase="queue")  # as the present call last reported it
        self._called_at = self._heard_at = 0.0
        self._ended_at: float | None = None

    def call(self) -> Any:
        now = time.monotonic()
        if self._called_at:
            self._earlier = earlier = self._progress_at(self._heard_at)
            earlier.timings.failover += now - self._heard_at
            if self._latest.router:
                earlier.lost.append(self._latest.router)
                earlier.recoveries += 1
            self._latest = Progress(phase="failover")
        self._called_at = self._heard_at = now
        return super().call()

    def on_event(self, event: Event) -> bool:
        """Also false for an event that has nothing but progress."""
        self._heard_at, is_first = time.monotonic(), self._awaiting_first_event
        is_new = super().on_event(event)
        if not event.HasField("progress"):
            return is_new
        # Merging a slow reader's events can put an older report after a newer one.
        if total_seconds(event.progress.timings) >= total_seconds(self._latest.timings):
            self._latest.CopyFrom(event.progress)
        if self.finished:
            self._ended_at = self._called_at  # the last report has all of the call's time
            if self._earlier.timings.failover:
                event.timings.CopyFrom(self._progress_at(self._ended_at).timings)
        return is_new and bool(is_first or event.token_ids or event.finish_reason)

    @property
    def tokens(self) -> Sequence[int]:
        """Those that the first choice has received."""
        return self._resume.received[0].ids

    def continue_from(self, tokens: list[int]) -> int:
        """The next call resumes the first choice from other tokens. Returns the prompt's cached tokens."""
        self._earlier = self._progress_at(self._ended_at or time.monotonic())
        self._latest, self._called_at, self._ended_at = Progress(phase="queue"), 0.0, None
        self._resume.received[0].ids[:] = tokens[: self._request.sampling.max_tokens]
        self.finished = False
        return self._earlier.cached_tokens

    def progress(self) -> Progress | None:
        """None if no router has accepted it."""
        return self._progress_at(self._ended_at or time.monotonic()) if self._first_event else None

    def _progress_at(self, now: float) -> Progress:
        """The time since the last report is counted for the phase that it named."""
        earlier, latest = self._earlier, self._latest
        seconds = {each: getattr(earlier.timings, each) + getattr(latest.timings, each) for each in PHASES}
        if latest.phase in seconds:
            seconds[latest.phase] += max(now - self._called_at - total_seconds(latest.timings), 0)
        received = sum(len(tokens.ids) for tokens in self._resume.received)
        return Progress(
            timings=Timings(**seconds),
            groups=[*earlier.groups, *latest.groups],
            lost=[*earlier.lost, *latest.lost],
            recoveries=earlier.recoveries + latest.recoveries,
            prompt_tokens=self._first_event.prompt_tokens if self._first_event else 0,
            cached_tokens=latest.cached_tokens or earlier.cached_tokens,
            completion_tokens=max(latest.completion_tokens, received),
        )
