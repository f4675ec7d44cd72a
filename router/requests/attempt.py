"""One attempt at some choices of a request: from a prefill group to a decode group, and on to their end.

worker.proto has the order of a hand-off's messages.
"""

import secrets
import time
from typing import Protocol

from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.worker_pb2 import (
    Abort,
    Command,
    Proceed,
    PromptScores,
    Pull,
    Refused,
    Signal,
    Start,
    Token,
)
from kvbaton.router.requests.request import Answer
from kvbaton.router.workers.group import Loss, WorkerGroup
from kvbaton.router.workers.placement import Candidate, pick_decode, pick_prefill, worth_a_hand_off
from kvbaton.router.workers.pool import Suits
from kvbaton.router.workers.registry import WorkerRegistry


class Owner(Protocol):
    def leg_refused(self, group: WorkerGroup, refusal: Refused) -> None: ...

    def leg_lost(self, group: WorkerGroup, loss: Loss) -> None: ...


class Leg:
    def __init__(
        self, answer: Answer, choices: list[int], probation: int, registry: WorkerRegistry, owner: Owner
    ) -> None:
        """Several choices share a leg only until their first tokens part them."""
        self.choices, self.closed = choices, False
        self._answer, self._fleet, self._owner = answer, registry, owner
        self._id = secrets.randbits(63) + 1
        self._start = Start(
            prompt=answer.job.prompt,
            sampling=answer.sampling,
            choices=choices,
            made=answer.choices[choices[0]].tokens,
            request=answer.key,
            epoch=answer.epoch,
            probation=probation,
            traceparent=answer.span.traceparent,
        )
        self._start.sampling.max_tokens = max(answer.sampling.max_tokens, 1)  # the answer drops an extra one
        self._tokens = [*answer.job.prompt, *self._start.made]
        self._hashes: dict[int, list[bytes]] = {}  # by block size
        self._decode: WorkerGroup | None = None
        self._prefill: WorkerGroup | None = None
        self._handing_off = False  # the decode group has yet to be told to proceed
        self._pulling = False
        self._expected_at: WorkerGroup | None = None
        self._first_tokens: list[Token] = []

    @property
    def on_draining_group(self) -> bool:
        """A prompt that a draining prefill group has begun is left to finish there."""
        last = self._decode or self._prefill
        queued_at = self._prefill if self._handing_off and not self._pulling else None
        return any(group.draining for group in (last, queued_at) if group)

    def start(self, suits: Suits, settings: RoutingSettings) -> None:
        """Some decode group must suit."""
        to_make = self._start.sampling.max_tokens - len(self._start.made)
        groups = self._fleet.decode.shortlist(suits, self._hashes_for)
        has_partners = any(group.fingerprint in self._fleet.prefill.by_fingerprint for group in groups)
        best = pick_decode(self._candidates(groups), to_make, has_partners)
        partners = self._partners(best.group)
        prefill = pick_prefill(self._candidates(partners)) if partners else None
        hand_off = prefill is not None and (
            settings.remote_prefill == "always" or worth_a_hand_off(best, prefill, settings.ttft_target)
        )
        if hand_off and to_make == 1:  # the first token is the whole answer
            self._start_prefill(partners)
        else:
            self._decode, self._handing_off, self._start.hand_off = best.group, hand_off, hand_off
            best.group.start(self._id, self._start, self, best.uncached)
            if prefill and hand_off:
                self._expected_at = prefill.group
                prefill.group.expected[self._id] = prefill.uncached

    def close(self) -> None:
        """Frees whatever the groups still hold for it. No token of it is heard afterwards."""
        self.closed = True
        self._withdraw()
        for group in (self._decode, self._prefill):
            if group:
                group.drop(self._id)

    def admitted(self, group: WorkerGroup, cached_tokens: int) -> None:
        self._withdraw()
        if not self._start.made:
            self._answer.clock.began = time.monotonic()  # last by the group that computes it
            self._answer.cached_tokens = cached_tokens
        if not (self._handing_off and self._decode):
            return
        if group is self._prefill:
            self._pulling = True
            self._decode.send(Command(job=self._id, pull=Pull(address=group.info.address)))
        elif partners := self._partners(group):  # picked only now, by the freshest load
            self._start_prefill(partners)
        else:
            self._proceed([])

    def sampled(self, group: WorkerGroup, token: Token) -> None:
        self._answer.weights = self._answer.weights or group.weights
        goes_on = self._answer.add(token)
        if self._pulling and group is self._decode and not self._start.made:
            self._pulling, self._answer.clock.taken_over = False, time.monotonic()
        going_on = [] if goes_on else [i for i in self.choices if not self._answer.choices[i].finish_reason]
        if not self._answer.running or not (goes_on or going_on):
            self.close()
        elif group is self._prefill:
            self._first_tokens.append(token)
            if len(self._first_tokens) == len(self.choices):  # they all come in one report
                self._proceed(
                    [t for t in self._first_tokens if not self._answer.choices[t.choice].finish_reason]
                )
        elif not goes_on:
            group.send(Command(job=self._id, abort=Abort(choice=token.choice)))

    def scored(self, group: WorkerGroup, scores: PromptScores) -> None:
        self._answer.weights = self._answer.weights or group.weights
        self._answer.add_prompt_scores(scores)

    def refused(self, group: WorkerGroup, refusal: Refused) -> None:
        self._owner.leg_refused(group, refusal)

    def lost(self, group: WorkerGroup, loss: Loss) -> None:
        if self._decode and group is self._prefill and not self._handing_off:
            self._decode.send(Command(job=self._id, stop_pull=Signal()))  # if the pull is still waiting
        else:
            self.close()
            self._owner.leg_lost(group, loss)

    def _withdraw(self) -> None:
        if self._expected_at:
            self._expected_at.expected.pop(self._id, None)

    def _start_prefill(self, groups: list[WorkerGroup]) -> None:
        best = pick_prefill(self._candidates(groups))
        self._prefill = best.group
        best.group.start(self._id, self._start, self, best.uncached)

    def _proceed(self, first_tokens: list[Token]) -> None:
        self._handing_off = False
        if self._decode:
            self._decode.send(Command(job=self._id, proceed=Proceed(first_tokens=first_tokens)))

    def _partners(self, decode: WorkerGroup) -> list[WorkerGroup]:
        """Prefill groups whose KV means the same to `decode`."""

        def suits(group: WorkerGroup) -> bool:
            return group.fingerprint == decode.fingerprint and len(self._tokens) < group.max_tokens

        return self._fleet.prefill.shortlist(suits, self._hashes_for)

    def _candidates(self, groups: list[WorkerGroup]) -> list[Candidate[WorkerGroup]]:
        return [group.candidate(len(self._tokens), self._hashes_for(group.block_size)) for group in groups]

    def _hashes_for(self, size: int) -> list[bytes]:
        if size not in self._hashes:
            self._hashes[size] = extend_hashes([], self._tokens, size, self._start.sampling.cache_salt)
        return self._hashes[size]
