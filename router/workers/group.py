"""The router's handle on one worker group: what it knows of the group, and its attempts there."""

import asyncio
from collections import deque
from enum import Enum, auto
from typing import Protocol

from kvbaton.common.block_hash import reusable_blocks
from kvbaton.common.cache_sources import is_as_precise
from kvbaton.common.model.cache import CacheSpec
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL, GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import (
    Abort,
    AddRequest,
    Allocated,
    Command,
    DroppedAttempt,
    PromptScores,
    Report,
    SampledToken,
)
from kvbaton.router.workers.placement import Candidate

_ReportPart = Allocated | PromptScores | SampledToken


class Loss(Enum):
    """How an attempt lost its group."""

    DRAINED = auto()
    CRASHED = auto()  # or froze; any of its requests may be the cause
    CRASHED_ISOLATED = auto()  # in a step that ran this attempt alone


class AttemptListener(Protocol):
    """Receives what a group reports about one attempt. requests/attempt.py implements it."""

    def on_allocated(self, group: "WorkerGroup", cached_tokens: int) -> None: ...

    def on_token(self, group: "WorkerGroup", token: SampledToken) -> None: ...

    def on_prompt_scores(self, group: "WorkerGroup", scores: PromptScores) -> None: ...

    def on_dropped(self, group: "WorkerGroup", dropped: DroppedAttempt) -> None: ...

    def on_lost(self, group: "WorkerGroup", loss: Loss) -> None: ...

    def on_error(self, error: Exception) -> None:
        """It has raised this while it handled a part of a report."""


class WorkerGroup:
    def __init__(self, info: GroupInfo, cache: CacheSpec, problem: str) -> None:
        self.info, self._cache = info, cache.with_state_pages(info.state_pages)
        self.problem = problem  # why the router cannot use it; empty if it can
        # By adapter, with "" for the base model: a digest of all the weights that would serve a request.
        base = f"{info.fingerprint['weights']} {info.fingerprint['quantization']}"
        self.weights_digests = {"": base} | {name: f"{base} {each}" for name, each in info.adapters.items()}
        # Copied because placement reads them for every candidate, and a message's fields are slow to read.
        self.fingerprint = repr(sorted(info.fingerprint.items()))
        self.block_size, self.max_model_len = info.block_size, info.max_tokens
        self._dtype, self._kv_dtype = info.dtype, info.kv_dtype
        self.load = Load()
        self.draining = False
        self.cached: set[bytes] = set()  # the keys of the blocks in its prefix cache
        self.commands: asyncio.Queue[Command] = asyncio.Queue()  # connector.py sends them
        self.attempts: dict[int, AttemptListener] = {}
        # Prompt tokens that `load` does not include yet: by attempt, those that will probably come here once
        # a decode group has reserved blocks; and in order, those of each request that was sent since.
        self.expected_tokens: dict[int, int] = {}
        self._unreported_tokens: deque[int] = deque()
        # By attempt: the block hashes of each prompt that this prefill group has yet to finish.
        self.pending_prompts: dict[int, list[bytes]] = {}
        self.requests_sent = 0
        self._isolated_attempt_id = 0

    @property
    def state(self) -> str:
        return "incompatible" if self.problem else "draining" if self.draining else "ready"

    @property
    def backlog(self) -> float:
        """Seconds of work in its prompts. Each decoding sequence has one pending token, which is left out."""
        return max(self.load.pending_tokens - self.load.streams, 0) / max(self.load.prompt_speed, 1e-3)

    def num_cached(self, num_tokens: int, hashes: list[bytes]) -> int:
        return self.block_size * reusable_blocks(
            self._cache, hashes, self.cached, num_tokens, self.block_size
        )

    def may_pull_from(self, source: "WorkerGroup", adapter: str) -> bool:
        """The source must have the same weights, and must not be less precise."""
        same_weights = source.weights_digests.get(adapter) == self.weights_digests.get(adapter)
        kv_dtype = source.load.rounded_kv_dtype or source._kv_dtype
        as_precise = is_as_precise(source._dtype, self._dtype) and is_as_precise(kv_dtype, self._kv_dtype)
        return same_weights and as_precise and source.fingerprint == self.fingerprint

    def candidate(self, num_tokens: int, hashes: list[bytes], share_ahead: float) -> Candidate["WorkerGroup"]:
        size, load = self.block_size, self.load
        queued = load.pending_tokens + sum(self._unreported_tokens) + sum(self.expected_tokens.values())
        cached = self.num_cached(num_tokens, hashes)
        pending = self._num_pending(hashes[: (num_tokens - 1) // size], cached)
        lacks_kv = uncached = num_tokens - cached
        if self._cache.state:
            kv_blocks = reusable_blocks(self._cache.without_state, hashes, self.cached, num_tokens, size)
            lacks_kv = num_tokens - size * kv_blocks
        free_blocks = self.info.kv_blocks_total - load.kv_blocks_in_use
        return Candidate(
            group=self,
            uncached=uncached,
            queued=round(queued * share_ahead),
            sequences=load.running + load.waiting + len(self._unreported_tokens),
            has_room=self._cache.most_pages(lacks_kv, size, 0) <= free_blocks * self._cache.pages_per_block,
            placed=self.requests_sent,
            speed=max(load.prompt_speed, 1e-3),
            pull_speed=load.pull_speed,
            kv_only=uncached - lacks_kv,
            state_tokens=self._cache.state_tokens(size),
            pending=pending,
        )

    def _num_pending(self, hashes: list[bytes], cached: int) -> int:
        """The tokens after `cached` that another prompt here shares. A hybrid would lack a snapshot there."""
        count = cached // self.block_size
        for other in () if self._cache.state else self.pending_prompts.values():
            while count < min(len(hashes), len(other)) and hashes[count] == other[count]:
                count += 1
        return count * self.block_size - cached

    def add_request(
        self, attempt_id: int, add: AddRequest, listener: AttemptListener, placed: Candidate["WorkerGroup"]
    ) -> None:
        is_prefill = self.info.role == ROLE_PREFILL
        computes = is_prefill or not add.hand_off
        self.attempts[attempt_id] = listener
        self.requests_sent += 1
        self._unreported_tokens.append(placed.to_compute if computes else 0)
        command = Command(attempt_id=attempt_id, add_request=add)
        if computes and placed.source:
            prefix, source = command.add_request.prefix, placed.source.info
            prefix.group_id, prefix.address, prefix.role = source.id, source.address, source.role
            prefix.block_size = source.block_size
            prefix.tokens = (
                len(add.prompt_token_ids) + len(add.output_token_ids) - placed.uncached + placed.pulled
            )
        if is_prefill:  # it samples one token, so its pool need not fit the answer
            sampling = command.add_request.sampling
            sampling.max_tokens = len(add.output_token_ids) + 1
            sampling.min_tokens = min(sampling.min_tokens, sampling.max_tokens)
        self.send(command)

    def abort(self, attempt_id: int) -> None:
        """Its listener hears nothing more from this group."""
        if self.attempts.pop(attempt_id, None):
            self.send(Command(attempt_id=attempt_id, abort=Abort()))

    def send(self, command: Command) -> None:
        self.commands.put_nowait(command)

    def on_report(self, report: Report) -> None:
        self.load.CopyFrom(report.load)
        for index, threads in enumerate(report.rank_threads):
            self.info.ranks[index].threads = threads
        self._isolated_attempt_id = report.isolated_attempt_id
        while len(self._unreported_tokens) > self.requests_sent - report.requests_seen:
            self._unreported_tokens.popleft()
        self.cached.update(report.cached)
        self.cached.difference_update(report.evicted)
        parts: list[_ReportPart] = [*report.allocated, *report.prompt_scores, *report.tokens]
        for part in parts:
            if listener := self.attempts.get(part.attempt_id):
                try:
                    self._deliver(part, listener)
                except Exception as error:  # it must end only that request
                    listener.on_error(error)
        for dropped in report.dropped:
            if listener := self.attempts.pop(dropped.attempt_id, None):
                listener.on_dropped(self, dropped)

    def _deliver(self, part: _ReportPart, listener: AttemptListener) -> None:
        if isinstance(part, SampledToken):
            listener.on_token(self, part)
        elif isinstance(part, Allocated):
            listener.on_allocated(self, part.cached_tokens)
        else:
            listener.on_prompt_scores(self, part)

    def on_disconnected(self) -> None:
        for attempt_id in list(self.attempts):  # oldest first
            if listener := self.attempts.pop(attempt_id, None):
                crash = Loss.CRASHED_ISOLATED if attempt_id == self._isolated_attempt_id else Loss.CRASHED
                listener.on_lost(self, Loss.DRAINED if self.draining else crash)
