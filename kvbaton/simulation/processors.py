"""Decides when a simulated step ends: on a group's own devices, or on cores that groups lend each other."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from kvbaton.engine.devices.core_shares import CoreClaim, Right, divide_cores, rights_of

OnEnd = Callable[[float], None]  # takes the step's seconds


class Processor(Protocol):
    def run(self, work: float, on_end: OnEnd) -> None:
        """A group's steps end in the order in which they are given."""


class Devices:
    """A step's work is its seconds through all the pipeline stages."""

    def __init__(self, stages: int) -> None:
        self._stages, self._last_end = stages, 0.0

    def run(self, work: float, on_end: OnEnd) -> None:
        loop = asyncio.get_running_loop()
        self._last_end = max(loop.time() + work, self._last_end + work / self._stages)
        loop.call_at(self._last_end, on_end, work)


@dataclass
class _Step:
    work: float
    work_left: float
    on_end: OnEnd
    start_time: float


class SharedCores:
    """A host's cores, with the rights that `serve` gives its groups, and the rules of the kernels' cores.h.

    A step's work is its seconds on one core. More cores divide all of that but `serial` seconds.
    """

    def __init__(self, cores: int, is_prefill: Sequence[bool], serial: float) -> None:
        self._serial = serial
        shares = divide_cores(range(cores), cores, len(is_prefill))
        claims = [CoreClaim(share.cores, group, is_prefill[group]) for group, share in enumerate(shares)]
        # Each group's right to a core, and the number of cores to which they have just those rights.
        self._cores = Counter(zip(*rights_of(claims, [0] * cores), strict=True))
        self._queues = [deque[_Step]() for _ in claims]  # each group runs its first
        self._speeds: dict[int, float] = {}  # each group's work in a second, since `_divided_at`
        self._divided_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def processor_of(self, group: int) -> Processor:
        return _GroupCores(partial(self._run, group))

    def _run(self, group: int, work: float, on_end: OnEnd) -> None:
        self._queues[group].append(_Step(work, work, on_end, self._advance()))
        self._divide()

    def _end(self, group: int) -> None:
        now, queue = self._advance(), self._queues[group]
        step = queue.popleft()
        if queue:
            queue[0].start_time = now
        self._divide()
        step.on_end(now - step.start_time)

    def _advance(self) -> float:
        """Counts the work that was done since the cores were last divided. Returns the time."""
        now = asyncio.get_running_loop().time()
        for group, speed in self._speeds.items():
            self._queues[group][0].work_left -= speed * (now - self._divided_at)
        self._divided_at = now
        return now

    def _divide(self) -> None:
        running = {group: queue[0] for group, queue in enumerate(self._queues) if queue}
        held: dict[int, float] = {}  # cores, by group
        for rights, count in self._cores.items():
            owners = [g for g in running if rights[g] is Right.OWNED]
            holders = owners or [g for g in running if rights[g] is not Right.FORBIDDEN]
            for group in holders:
                held[group] = held.get(group, 0) + count / len(holders)
        speeds = self._speeds = {group: self._speed(running[group], cores) for group, cores in held.items()}
        if self._timer:
            self._timer.cancel()
        if speeds:
            seconds, first = min((running[group].work_left / speed, group) for group, speed in speeds.items())
            self._timer = asyncio.get_running_loop().call_later(seconds, self._end, first)

    def _speed(self, step: _Step, cores: float) -> float:
        """Amdahl's law. A part of one core slows the whole step."""
        return min(cores, step.work / (self._serial + (step.work - self._serial) / cores))


@dataclass(frozen=True)
class _GroupCores:
    start: Callable[[float, OnEnd], None]

    def run(self, work: float, on_end: OnEnd) -> None:
        self.start(work, on_end)
