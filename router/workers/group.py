"""The router's end of one worker group's stream, and what it knows of that group."""

import asyncio
from collections import deque
from enum import Enum, auto
from typing import Protocol

from kvbaton.common.block_hash import reusable_blocks
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL, GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import Abort, Command, PromptScores, Refused, Report, Start, Token
from kvbaton.router.workers.placement import Candidate


class Loss(Enum):
    """How a job came to lose its group."""

    DRAINED = auto()
    CRASHED = auto()  # or froze, perhaps because of this job
    CRASHED_ALONE = auto()  # in a step that this job had to itself


class AttemptListener(Protocol):
    """Hears what a group says of one job."""

    def admitted(self, group: "WorkerGroup", cached_tokens: int) -> None: ...

    def sampled(self, group: "WorkerGroup", token: Token) -> None: ...

    def scored(self, group: "WorkerGroup", scores: PromptScores) -> None: ...

    def refused(self, group: "WorkerGroup", refusal: Refused) -> None: ...

    def lost(self, group: "WorkerGroup", loss: Loss) -> None: ...


class WorkerGroup:
    def __init__(self, info: GroupInfo, problem: str) -> None:
        self.info = info
        self.problem = problem  # why the router cannot use it, if so
        self.weights = f"{info.fingerprint['weights']} {info.fingerprint['quantization']}"
        # Placement reads these for every group that it weighs, and a message's fields are slow.
        self.fingerprint = repr(sorted(info.fingerprint.items()))
        self.block_size, self.max_tokens = info.block_size, info.max_tokens
        self.load = Load()
        self.draining = False
        self.commands: asyncio.Queue[Command] = asyncio.Queue()
        self.cached: set[bytes] = set()
        self._passengers: dict[int, AttemptListener] = {}
        self._on_trial = 0
        self._started = 0
        self.expected: dict[int, int] = {}  # tokens of jobs that will come once decode has their blocks
        self._unseen: deque[int] = deque()  # tokens to compute, of each start that `load` predates

    @property
    def state(self) -> str:
        return "incompatible" if self.problem else "draining" if self.draining else "ready"

    @property
    def backlog(self) -> float:
        """Seconds that it needs for the prompts that it has. Each stream has one token pending."""
        return max(self.load.pending_tokens - self.load.streams, 0) / max(self.load.prompt_speed, 1e-3)

    def candidate(self, tokens: int, hashes: list[bytes]) -> Candidate["WorkerGroup"]:
        size, load = self.block_size, self.load
        uncached = tokens - size * reusable_blocks(hashes, self.cached, tokens, size)
        return Candidate(
            group=self,
            uncached=uncached,
            queued=load.pending_tokens + sum(self._unseen) + sum(self.expected.values()),
            streams=load.running + load.waiting + len(self._unseen),
            has_room=uncached <= size * (self.info.kv_blocks_total - load.kv_blocks_in_use),
            placed=self._started,
            speed=max(load.prompt_speed, 1e-3),
        )

    def start(self, job: int, start: Start, passenger: AttemptListener, uncached: int) -> None:
        self._passengers[job] = passenger
        self._started += 1
        self._unseen.append(0 if start.hand_off and self.info.role != ROLE_PREFILL else uncached)
        command = Command(job=job, start=start)
        if self.info.role == ROLE_PREFILL:  # its pool need not fit the answer
            sampling = command.start.sampling
            sampling.max_tokens = len(start.made) + 1
            sampling.min_tokens = min(sampling.min_tokens, sampling.max_tokens)
        self.send(command)

    def send(self, command: Command) -> None:
        self.commands.put_nowait(command)

    def drop(self, job: int) -> None:
        if self._passengers.pop(job, None):
            self.send(Command(job=job, abort=Abort()))

    def receive(self, report: Report) -> None:
        self.load.CopyFrom(report.load)
        self._on_trial = report.on_trial
        while len(self._unseen) > self._started - report.starts_seen:
            self._unseen.popleft()
        self.cached.update(report.cached)
        self.cached.difference_update(report.evicted)
        for admitted in report.admitted:
            if passenger := self._passengers.get(admitted.job):
                passenger.admitted(self, admitted.cached_tokens)
        for scores in report.prompt_scores:
            if passenger := self._passengers.get(scores.job):
                passenger.scored(self, scores)
        for token in report.tokens:
            if passenger := self._passengers.get(token.job):
                passenger.sampled(self, token)
        for refusal in report.refused:
            if passenger := self._passengers.pop(refusal.job, None):
                passenger.refused(self, refusal)

    def close(self) -> None:
        for job in list(self._passengers):  # oldest first
            if passenger := self._passengers.pop(job, None):
                crash = Loss.CRASHED_ALONE if job == self._on_trial else Loss.CRASHED
                passenger.lost(self, Loss.DRAINED if self.draining else crash)
