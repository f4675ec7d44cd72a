"""Sees a request to its end. Every unfinished choice has a leg, and a lost leg is simply started again
from the tokens so far: a first start, a failover, a drain and a resumption are all `replan`.
"""

import asyncio

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_FAILED
from kvbaton.protos.v1.worker_pb2 import Refused
from kvbaton.router.requests.attempt import Leg
from kvbaton.router.requests.request import Answer
from kvbaton.router.workers.group import Loss, WorkerGroup
from kvbaton.router.workers.registry import WorkerRegistry

MOST_STRIKES = 2  # crashes of a step of its own
# Tokens to make alone after a crash. A fault in a request comes back at the same token, so the first
# probation is short; but a dying group's last tokens may be lost, which puts that token further off.
PROBATIONS = (1, 16)


class Flight:
    def __init__(self, answer: Answer, registry: WorkerRegistry, settings: RoutingSettings) -> None:
        self.answer, self._fleet, self._settings = answer, registry, settings
        self.started = False
        self.recoveries = 0
        self._legs: list[Leg] = []
        self._crashed: set[str] = set()  # ids of groups
        self._strikes = self._probation = 0
        self._stranded: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.started = True
        self.replan()

    def replan(self) -> None:
        """Call whenever the fleet has changed."""
        if not (self.started and self.answer.running):
            return
        has_group = any(map(self._suits, self._fleet.decode.ready))
        for leg in self._legs:
            if has_group and leg.on_draining_group:  # with nowhere to go, it ends where it is
                self.answer.span.add_event("left a draining group")
                leg.close()
        self._legs = [leg for leg in self._legs if not leg.closed]
        covered = {index for leg in self._legs for index in leg.choices}
        loose = {
            i: c.tokens for i, c in enumerate(self.answer.choices) if not (c.finish_reason or i in covered)
        }
        if loose and not has_group:
            loop = asyncio.get_running_loop()
            self._stranded = self._stranded or loop.call_later(self._settings.recovery_timeout, self._give_up)
            return
        self._stop_waiting()
        for choices in [[i for i in loose if not loose[i]], *([i] for i in loose if loose[i])]:
            if choices:
                self._legs.append(Leg(self.answer, choices, self._probation, self._fleet, self))
                self._legs[-1].start(self._suits, self._settings)
        self._probation = 0

    def close(self) -> None:
        self._stop_waiting()
        while self._legs:
            self._legs.pop().close()

    def leg_lost(self, group: WorkerGroup, loss: Loss) -> None:
        self.answer.span.add_event("lost a group", group=group.info.id)
        self.recoveries += 1
        self._strikes += loss is Loss.CRASHED_ALONE
        if loss is not Loss.DRAINED:
            self._crashed.add(group.info.id)
            self._probation = PROBATIONS[len(self._crashed) > 1]
        if self._strikes >= MOST_STRIKES:
            self._fail(f"The request crashed {MOST_STRIKES} groups that ran it alone. Do not send it again.")
        self.replan()

    def leg_refused(self, group: WorkerGroup, refusal: Refused) -> None:
        if refusal.superseded:
            self.answer.supersede()
            self.close()
        elif refusal.invalid:
            self._fail(refusal.reason, Code.INVALID_ARGUMENT)
        else:
            self._fail(f"{group.info.id} refused the request: {refusal.reason}")

    def _suits(self, group: WorkerGroup) -> bool:
        job, weights = self.answer.job, self.answer.weights
        fits = len(job.prompt) + job.sampling.max_tokens <= group.max_tokens
        return fits and weights in ("", group.weights)

    def _give_up(self) -> None:
        which = " with the request's weights" if self.answer.weights else ""
        waited = f"{self._settings.recovery_timeout:g} s"
        self._fail(f"No decode group{which} came in {waited}. See `kvbaton status`.", Code.UNAVAILABLE)

    def _stop_waiting(self) -> None:
        if self._stranded:
            self._stranded.cancel()
            self._stranded = None

    def _fail(self, message: str, code: Code = Code.INTERNAL) -> None:
        log.warning(
            "Request %s has failed: %s",
            self.answer.request_id,
            code.name if code is Code.INVALID_ARGUMENT else message,
        )
        self.answer.cut_short(REQUEST_STATE_FAILED, KvbatonError(message, code))
        self.close()
