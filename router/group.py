"""The router's end of one worker group's stream, and what it knows of that group."""

import asyncio
from collections import deque
from typing import Protocol

from kvbaton.common.block_hash import reusable_blocks
from kvbaton.common.job import Job
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL, GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import Abort, Command, Report, Start, Token
from kvbaton.router.placement import Candidate


class Passenger(Protocol):
    """Hears what a group says of one job."""

    def admitted(self, group: "Group", cached_tokens: int) -> None: ...

    def sampled(self, group: "Group", token: Token) -> None: ...

    def lost(self, group: "Group", reason: str) -> None: ...


class Group:
    def __init__(self, info: GroupInfo, problem: str) -> None:
        self.info = info
        self.problem = problem  # why the router cannot use it, if so
        self.load = Load()
        self.commands: asyncio.Queue[Command] = asyncio.Queue()
        self._cached: set[bytes] = set()
        self._passengers: dict[int, Passenger] = {}
        self._started = 0
        self._unseen: deque[int] = deque()  # tokens to compute, of each start that `load` predates

    @property
    def waiting(self) -> int:
        return self.load.waiting + len(self._unseen)

    def candidate(self, prompt_tokens: int, hashes: list[bytes]) -> Candidate["Group"]:
        size = self.info.block_size
        uncached = prompt_tokens - size * reusable_blocks(hashes, self._cached, prompt_tokens, size)
        return Candidate(
            group=self,
            uncached=uncached,
            queued=self.load.pending_tokens + sum(self._unseen),
            streams=self.load.running + self.waiting,
            has_room=uncached <= size * (self.info.kv_blocks_total - self.load.kv_blocks_in_use),
            placed=self._started,
        )

    def start(self, job: Job, passenger: Passenger, uncached: int, hand_off: bool) -> None:
        self._passengers[job.id] = passenger
        self._started += 1
        self._unseen.append(0 if hand_off and self.info.role != ROLE_PREFILL else uncached)
        start = Start(prompt=job.prompt, sampling=job.sampling.to_proto(), hand_off=hand_off)
        if self.info.role == ROLE_PREFILL:  # its pool need not fit the answer
            start.sampling.max_tokens, start.sampling.min_tokens = 1, min(job.sampling.min_tokens, 1)
        self.send(Command(job=job.id, start=start))

    def send(self, command: Command) -> None:
        self.commands.put_nowait(command)

    def drop(self, job: int) -> None:
        if self._passengers.pop(job, None):
            self.send(Command(job=job, abort=Abort()))

    def receive(self, report: Report) -> None:
        self.load.CopyFrom(report.load)
        while len(self._unseen) > self._started - report.starts_seen:
            self._unseen.popleft()
        self._cached.update(report.cached)
        self._cached.difference_update(report.evicted)
        for admitted in report.admitted:
            if passenger := self._passengers.get(admitted.job):
                passenger.admitted(self, admitted.cached_tokens)
        for token in report.tokens:
            if passenger := self._passengers.get(token.job):
                passenger.sampled(self, token)
        for refused in report.refused:
            if passenger := self._passengers.pop(refused.job, None):
                passenger.lost(self, f"refused the request: {refused.reason}")

    def close(self) -> None:
        while self._passengers:
            self._passengers.popitem()[1].lost(self, "went away")
