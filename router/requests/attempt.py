"""One attempt at some choices of a request: it takes them through a prefill group and a decode group.

It can do without its prefill group after the first token, but it never replaces a group. If it loses one
that it needs, it closes, and the dispatcher starts a new attempt from the tokens so far. worker.proto lists
the messages of a hand-off.
"""

import secrets
from enum import Enum, auto
from typing import Protocol

from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.worker_pb2 import (
    Abort,
    AddRequest,
    Command,
    DroppedAttempt,
    Empty,
    PromptScores,
    SampledToken,
    StartDecode,
    StartPull,
)
from kvbaton.router.requests.request import RouterRequest
from kvbaton.router.workers.group import Loss, WorkerGroup
from kvbaton.router.workers.placement import Candidate, worth_a_hand_off
from kvbaton.router.workers.pool import GroupFilter
from kvbaton.router.workers.registry import WorkerRegistry
from kvbaton.router.workers.selector import GroupSelector


class AttemptState(Enum):
    """docs/architecture.md has the diagram. Only `Attempt._move` changes an attempt's state."""

    NEW = auto()
    RESERVING = auto()  # the decode group has been asked for blocks
    PREFILL_QUEUED = auto()  # it has them, and the prefill group has been asked for its own
    PREFILLING = auto()  # the prefill group computes the prompt, and the decode group pulls the KV
    TRANSFERRING = auto()  # each choice has its first token, and the decode group pulls the rest of the KV
    DECODING = auto()  # the decode group works alone, and computes whatever KV it lacks
    PREFILL_ONLY = auto()  # only one token is wanted, so no decode group is used
    CLOSED = auto()


_S = AttemptState
TRANSITIONS = {
    _S.NEW: {_S.RESERVING, _S.DECODING, _S.PREFILL_ONLY},
    _S.RESERVING: {_S.PREFILL_QUEUED, _S.DECODING, _S.CLOSED},
    _S.PREFILL_QUEUED: {_S.PREFILLING, _S.CLOSED},
    _S.PREFILLING: {_S.TRANSFERRING, _S.CLOSED},
    _S.TRANSFERRING: {_S.DECODING, _S.CLOSED},
    _S.DECODING: {_S.CLOSED},
    _S.PREFILL_ONLY: {_S.CLOSED},
    _S.CLOSED: set(),
}


class FailureHandler(Protocol):
    """The dispatcher."""

    def on_attempt_dropped(
        self, request: RouterRequest, group: WorkerGroup, dropped: DroppedAttempt
    ) -> None: ...

    def on_attempt_lost(self, request: RouterRequest, group: WorkerGroup, loss: Loss) -> None: ...

    def on_output_error(self, request: RouterRequest, error: Exception) -> None: ...


class Attempt:
    def __init__(
        self,
        request: RouterRequest,
        choices: list[int],
        registry: WorkerRegistry,
        settings: RoutingSettings,
        handler: FailureHandler,
    ) -> None:
        """Several choices can share an attempt only if none of them has a token yet."""
        self.choices, self.state = choices, _S.NEW
        self._request, self._settings, self._handler = request, settings, handler
        self._id = secrets.randbits(63) + 1
        earlier_output = request.choices[choices[0]].tokens
        self._is_continuation = bool(earlier_output)
        self._add = AddRequest(
            prompt_token_ids=request.prompt,
            sampling=request.sampling,
            choices=choices,
            output_token_ids=earlier_output,
            request_key=request.key,
            epoch=request.epoch,
            num_tokens_to_isolate=request.crashes.num_tokens_to_isolate,
            traceparent=request.span.traceparent,
            tenant=request.tenant,
            adapter=request.adapter,
            generation_prompt_tokens=request.format.generation_prompt_tokens if request.format else 0,
        )
        self._add.sampling.max_tokens = max(request.sampling.max_tokens, 1)  # a group always samples a token
        owner = "" if settings.share_cache_across_keys else request.tenant
        # Every block hash starts from the salt, so this keeps keys apart in pools, at peers and on disk.
        self._add.sampling.cache_salt = f"{owner}/{request.sampling.cache_salt}"
        self._selector = GroupSelector(
            registry,
            request.prompt + earlier_output,
            self._add.sampling.cache_salt,
            request.adapter,
            request.share_ahead,
            # A prompt's log probabilities need its logits, which cached KV does not give.
            may_pull=self._is_continuation or not (request.sampling.echo and request.sampling.logprobs),
        )
        self._decode: WorkerGroup | None = None
        self._prefill: WorkerGroup | None = None
        self._likely_prefill: WorkerGroup | None = None  # placement counts on it to compute this prompt
        self._first_tokens: list[SampledToken] = []

    @property
    def should_leave_draining_group(self) -> bool:
        """A draining prefill group is left to finish a prompt that it has begun for a hand-off."""
        needs_prefill = self.state in (_S.PREFILL_QUEUED, _S.PREFILL_ONLY)
        return any(group.draining for group in (self._decode, needs_prefill and self._prefill) if group)

    def start(self, eligible: GroupFilter) -> None:
        """At least one decode group must be eligible."""
        tokens_left = self._add.sampling.max_tokens - len(self._add.output_token_ids)
        decode = self._selector.decode(eligible, tokens_left)
        always, ttft_target = self._settings.remote_prefill == "always", self._settings.ttft_target
        prefill = self._selector.prefill(decode.group)
        if prefill is None or not (always or worth_a_hand_off(decode, prefill, ttft_target)):
            self._move(_S.DECODING)
            self._decode = self._add_to(decode)
        elif tokens_left == 1:
            self._move(_S.PREFILL_ONLY)
            self._prefill = self._add_to(prefill)
            self._expect_at(prefill.group)
        else:
            self._move(_S.RESERVING)
            self._add.hand_off = True
            self._decode = self._add_to(decode)
            self._expect_at(prefill.group)
            prefill.group.expected_tokens[self._id] = prefill.to_compute

    def close(self) -> None:
        """Frees whatever the groups still hold for it. It receives nothing from them afterwards."""
        if self.state is not _S.CLOSED:
            self._move(_S.CLOSED)
            self._forget_likely_prefill()
            for group in filter(None, (self._decode, self._prefill)):
                group.abort(self._id)

    def interrupt(self) -> None:
        """Its choices are in a failover until they have their next tokens."""
        self._request.times.on_interrupted(filter(self._is_unfinished, self.choices))

    def on_allocated(self, group: WorkerGroup, cached_tokens: int) -> None:
        if self.state is not _S.RESERVING:
            self._on_prompt_begun(cached_tokens)
        if self.state is _S.PREFILL_QUEUED:
            self._move(_S.PREFILLING)
            self._tell_decode(Command(start_pull=StartPull(address=group.info.address)))
        elif self.state is _S.RESERVING:
            self._start_prefill(group, cached_tokens)

    def on_token(self, group: WorkerGroup, token: SampledToken) -> None:
        request = self._request
        self._keep_to_weights_of(group)
        continues = request.add_token(token)
        request.times.on_token(token.choice, self.state is _S.PREFILLING, not continues)
        if self.state is _S.TRANSFERRING:
            self._move(_S.DECODING)
        if not request.running or not (continues or any(map(self._is_unfinished, self.choices))):
            self.close()
        elif self.state is _S.PREFILLING:
            self._first_tokens.append(token)
            if len(self._first_tokens) == len(self.choices):  # they all come in one report
                self._move(_S.TRANSFERRING)
                self._forget_likely_prefill()
                tokens = [first for first in self._first_tokens if self._is_unfinished(first.choice)]
                self._tell_decode(Command(start_decode=StartDecode(first_tokens=tokens)))
        elif self.state is _S.DECODING and not continues:  # the group cannot see a stop string by itself
            self._tell_decode(Command(abort=Abort(choice=token.choice)))

    def on_prompt_scores(self, group: WorkerGroup, scores: PromptScores) -> None:
        self._keep_to_weights_of(group)
        self._request.add_prompt_scores(scores)

    def on_dropped(self, group: WorkerGroup, dropped: DroppedAttempt) -> None:
        self.close()
        self._handler.on_attempt_dropped(self._request, group, dropped)

    def on_error(self, error: Exception) -> None:
        self._handler.on_output_error(self._request, error)

    def on_lost(self, group: WorkerGroup, loss: Loss) -> None:
        if not (group is self._prefill and self.state is _S.DECODING):
            self.interrupt()
            self._request.add_loss(group.info.id)
        if group is self._prefill and self.state in (_S.TRANSFERRING, _S.DECODING):
            self._tell_decode(Command(stop_pull=Empty()))  # it then computes the KV, if it still lacks any
        else:
            self.close()
            self._handler.on_attempt_lost(self._request, group, loss)

    def _start_prefill(self, decode: WorkerGroup, cached_at_decode: int) -> None:
        """The reservation may have taken long, so the prefill group is chosen again, by the present load."""
        self._forget_likely_prefill()
        self._selector.find_sources()
        if prefill := self._selector.prefill(decode):
            self._move(_S.PREFILL_QUEUED)
            self._prefill = self._add_to(prefill)
            self._expect_at(prefill.group)
        else:
            self._move(_S.DECODING)
            self._on_prompt_begun(cached_at_decode)
            self._tell_decode(Command(start_decode=StartDecode()))

    def _on_prompt_begun(self, cached_tokens: int) -> None:
        self._request.times.on_prompt_begun()
        if not self._is_continuation:
            self._request.count_cached(cached_tokens)

    def _keep_to_weights_of(self, group: WorkerGroup) -> None:
        request = self._request
        request.weights_digest = request.weights_digest or group.weights_digests[request.adapter]

    def _move(self, state: AttemptState) -> None:
        assert state in TRANSITIONS[self.state], (
            f"an attempt cannot go from {self.state.name} to {state.name}"
        )
        self.state = state

    def _add_to(self, candidate: Candidate[WorkerGroup]) -> WorkerGroup:
        candidate.group.add_request(self._id, self._add, self, candidate)
        self._request.add_group(candidate.group.info.id)
        return candidate.group

    def _tell_decode(self, command: Command) -> None:
        assert self._decode
        command.attempt_id = self._id
        self._decode.send(command)

    def _expect_at(self, prefill: WorkerGroup) -> None:
        self._likely_prefill = prefill
        prefill.pending_prompts[self._id] = self._selector.hashes_for(prefill.block_size)

    def _forget_likely_prefill(self) -> None:
        if self._likely_prefill:
            self._likely_prefill.expected_tokens.pop(self._id, None)
            self._likely_prefill.pending_prompts.pop(self._id, None)

    def _is_unfinished(self, choice: int) -> bool:
        return not self._request.choices[choice].finish_reason
