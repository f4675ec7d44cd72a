"""Keeps an attempt running for every unfinished choice of every request.

A new attempt always starts from the prompt and the tokens so far. So a first start, a failover, a move off a
draining group and a Resume are all the same operation, `_dispatch`.
"""

import asyncio
from functools import partial

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_FAILED
from kvbaton.protos.v1.worker_pb2 import DroppedAttempt
from kvbaton.router.requests.attempt import Attempt, AttemptState
from kvbaton.router.requests.group_crashes import crashes_groups_error
from kvbaton.router.requests.request import RouterRequest
from kvbaton.router.workers.group import Loss, WorkerGroup
from kvbaton.router.workers.pool import GroupFilter
from kvbaton.router.workers.registry import WorkerRegistry


def _max_length(request: RouterRequest) -> int:
    return len(request.prompt) + max(request.sampling.max_tokens, 1)  # a group always samples a token


def can_decode(request: RouterRequest, group: WorkerGroup) -> bool:
    weights = group.weights_digests.get(request.adapter)
    fits = _max_length(request) <= group.max_model_len
    return fits and weights is not None and request.weights_digest in ("", weights)


class Dispatcher:
    def __init__(self, registry: WorkerRegistry, settings: RoutingSettings) -> None:
        self._registry, self._settings = registry, settings
        self.attempts: dict[RouterRequest, list[Attempt]] = {}
        self._recovery_timers: dict[RouterRequest, asyncio.TimerHandle] = {}  # of those that have no group

    def add(self, request: RouterRequest) -> None:
        self.attempts[request] = []
        self._dispatch(request)

    def remove(self, request: RouterRequest) -> None:
        """Call once it has ended. Frees all that the groups hold for it."""
        self._cancel_recovery_timer(request)
        for attempt in self.attempts.pop(request, ()):
            attempt.close()

    def on_groups_changed(self) -> None:
        for request in self.attempts:
            self._dispatch(request)

    def count_on_old_weights(self) -> int:
        """The requests that have begun on weights which no decode group in service has."""
        served = {
            each
            for group in self._registry.decode_groups_in_service()
            for each in group.weights_digests.values()
        }
        return sum(
            request.weights_digest not in served for request in self.attempts if request.weights_digest
        )

    def on_attempt_lost(self, request: RouterRequest, group: WorkerGroup, loss: Loss) -> None:
        request.crashes.record(group.info.id, loss)
        if request.crashes.is_the_cause:
            self._fail(request, crashes_groups_error().message)
        self._dispatch(request)

    def on_attempt_dropped(self, request: RouterRequest, group: WorkerGroup, dropped: DroppedAttempt) -> None:
        if dropped.superseded:
            request.end_as_superseded()
            self.remove(request)
        elif dropped.preempted:
            self._dispatch(request)
        elif dropped.invalid:
            self._fail(request, dropped.reason, Code.INVALID_ARGUMENT)
        else:
            self._fail(request, f"{group.info.id} dropped the request: {dropped.reason}")

    def on_output_error(self, request: RouterRequest, error: Exception) -> None:
        if isinstance(error, KvbatonError):
            self._fail(request, error.message, error.code, error.param)
        else:
            log.error("Request %s: its output cannot be processed", request.id, exc_info=error)
            self._fail(request, "The router failed. Its log has the cause.")

    def _dispatch(self, request: RouterRequest) -> None:
        if not request.running:
            return
        eligible, attempts = self._groups_for(request), self.attempts[request]
        has_group = any(map(eligible, self._registry.decode.ready))
        for attempt in attempts:
            # With no other decode group to go to, it finishes on the draining one.
            if has_group and attempt.state is not AttemptState.CLOSED and attempt.should_leave_draining_group:
                request.span.add_event("left a draining group")
                attempt.interrupt()
                attempt.close()
        attempts[:] = [attempt for attempt in attempts if attempt.state is not AttemptState.CLOSED]
        needed = _choices_without_attempt(request, attempts)
        if needed and not has_group:
            self._start_recovery_timer(request)
            return
        self._cancel_recovery_timer(request)
        for choices in needed:
            attempts.append(Attempt(request, choices, self._registry, self._settings, self))
            attempts[-1].start(eligible)
        request.crashes.num_tokens_to_isolate = 0  # the new attempts have copied it

    def _groups_for(self, request: RouterRequest) -> GroupFilter:
        registry, is_able = self._registry, partial(can_decode, request)
        if any(map(is_able, registry.decode_groups_in_service())):
            return lambda group: is_able(group) and not registry.is_on_standby(group)
        return is_able

    def _start_recovery_timer(self, request: RouterRequest) -> None:
        def give_up() -> None:
            needs = f"room for {_max_length(request)} tokens"
            needs += " and the request's weights" if request.weights_digest or request.adapter else ""
            message = f"No decode group with {needs} came in {seconds:g} s. See `kvbaton status`."
            self._fail(request, message, Code.UNAVAILABLE)

        seconds = self._settings.recovery_timeout
        if request not in self._recovery_timers:
            self._recovery_timers[request] = asyncio.get_running_loop().call_later(seconds, give_up)

    def _cancel_recovery_timer(self, request: RouterRequest) -> None:
        if timer := self._recovery_timers.pop(request, None):
            timer.cancel()

    def _fail(
        self, request: RouterRequest, message: str, code: Code = Code.INTERNAL, param: str | None = None
    ) -> None:
        request.end_early(REQUEST_STATE_FAILED, KvbatonError(message, code, param))
        self.remove(request)


def _choices_without_attempt(request: RouterRequest, attempts: list[Attempt]) -> list[list[int]]:
    """A list for each new attempt. The choices with no token yet share one, and so share the prefill."""
    covered = {index for attempt in attempts for index in attempt.choices}
    left = {i: c for i, c in enumerate(request.choices) if not c.finish_reason and i not in covered}
    not_begun = [index for index, choice in left.items() if not choice.tokens]
    return [not_begun] * bool(not_begun) + [[index] for index, choice in left.items() if choice.tokens]
