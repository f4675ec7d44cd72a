"""Goodput: the highest request rate at which 90% of requests meet their latency targets."""

import asyncio
import math
import sys
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from kvbaton.bench.client import CompletionsClient, Timing, random_prompt
from kvbaton.bench.traffic import Arrival, Traffic, with_prompts
from kvbaton.common.errors import Code, KvbatonError

MAX_GAP_FACTOR = 5  # the longest allowed gap between two tokens, in TPOT targets
STOP_SHARE = 0.2  # a trial stops once this share of its requests has missed: twice as many as may
PROBE_REQUESTS = 50  # in a short trial
RATE_STEP = 1.1  # the ratio between neighbouring rates that the search may try
PROBE_STRIDE = 4  # of those steps, between the first short trials
MAX_RATE = 4096.0
REFERENCE_PREFILL = 2000  # tokens/s: the speed of the machine for which the default targets are meant


class _TooManyMisses(Exception):
    """So many requests have missed their targets that the trial has already failed."""


@dataclass(frozen=True)
class LatencyTargets:
    ttft: float  # seconds
    tpot: float  # seconds

    def scaled_to(self, prefill_rate: float) -> "LatencyTargets":
        """Looser on a slow machine, where fixed targets might be out of every server's reach."""
        factor = max(1, REFERENCE_PREFILL / prefill_rate)
        return LatencyTargets(factor * self.ttft, factor * self.tpot)

    def met_by(self, timing: Timing) -> bool:
        return (
            timing.ttft <= self.ttft
            and timing.tpot <= self.tpot
            and timing.max_gap <= MAX_GAP_FACTOR * self.tpot
        )


@dataclass(frozen=True)
class Trial:
    ended: int  # requests
    misses: int  # of those
    timings: list[Timing]

    @property
    def passed(self) -> bool:
        return self.misses <= self.ended / 10

    @property
    def attainment(self) -> float:
        """The share that met the targets."""
        return 1 - self.misses / max(self.ended, 1)

    def __str__(self) -> str:
        return f"{self.misses} of {self.ended} requests missed"


Complete = Callable[[list[int], int], Awaitable[Timing]]  # takes a prompt and a number of output tokens


async def replay(
    complete: Complete, targets: LatencyTargets, arrivals: Iterable[Arrival], max_misses: float
) -> Trial:
    """Sends each request at its time, and stops early at more than `max_misses`. A refusal is a miss."""
    timings, ended, misses = list[Timing](), 0, 0

    async def send(arrival: Arrival) -> None:
        nonlocal ended, misses
        try:
            timings.append(await complete(arrival.prompt, arrival.tokens))
            met = targets.met_by(timings[-1])
        except KvbatonError as error:
            if error.code not in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED):
                raise
            met = False
        ended, misses = ended + 1, misses + (not met)
        if misses > max_misses:
            raise _TooManyMisses

    try:
        async with asyncio.TaskGroup() as tasks:
            clock = asyncio.get_running_loop().time
            start = clock()
            for arrival in arrivals:
                await asyncio.sleep(start + arrival.at - clock())
                tasks.create_task(send(arrival))
    except* _TooManyMisses:
        pass
    return Trial(ended, misses, timings)


async def run_trial(
    server: CompletionsClient, traffic: Traffic, targets: LatencyTargets, rate: float, requests: int
) -> Trial:
    arrivals = with_prompts(traffic.requests(requests, rate))
    trial = await replay(server.complete, targets, arrivals, STOP_SHARE * requests)
    print(f"  {server.url}, {rate:.2f} requests/s: {trial}", file=sys.stderr)
    await server.complete(random_prompt(16), 1)  # returns once the server has worked off its queue
    return trial


async def highest_passing(passes: Callable[[int], Awaitable[bool]], index: int, stride: int) -> int:
    """An index that passes while the next fails. It strides from `index` until it has both, and bisects."""
    passed, failed = None, None
    while passed is None or failed is None or failed - passed > 1:
        if await passes(index):
            passed = index
        else:
            failed = index
        if passed is None or failed is None:
            index += stride if failed is None else -stride
        else:
            index = (passed + failed) // 2
    return passed


async def find_goodput(
    passes: Callable[[float, int], Awaitable[bool]], start: float, requests: int, min_rate: float = 0.1
) -> tuple[float, float]:
    """A rate that passed a full trial, and the next higher one, which failed it. Short trials find where to
    begin. The first is 0 if `min_rate` was reached, and the second is infinite if MAX_RATE was."""

    async def narrow(index: int, stride: int, size: int) -> int:
        async def passes_at(index: int) -> bool:
            rate = start * RATE_STEP**index
            return rate < min_rate or (rate <= MAX_RATE and await passes(rate, size))

        return await highest_passing(passes_at, index, stride)

    # Short trials pass higher rates than full ones do.
    index = await narrow(0, PROBE_STRIDE, PROBE_REQUESTS) - 1 if requests > PROBE_REQUESTS else 0
    rate = start * RATE_STEP ** await narrow(
        index, 1 if requests > PROBE_REQUESTS else PROBE_STRIDE, requests
    )
    return rate if rate >= min_rate else 0, rate * RATE_STEP if rate * RATE_STEP <= MAX_RATE else math.inf
