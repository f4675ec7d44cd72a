"""Goodput: the highest request rate at which 90% of requests meet their latency targets."""

import asyncio
import math
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvbaton.bench.client import CompletionsClient, Timing, random_prompt
from kvbaton.common.errors import Code, KvbatonError

MAX_GAP_FACTOR = 5  # the longest allowed gap between two tokens, in TPOT targets
PROBE_REQUESTS = 50  # in a short trial
# Both are ratios between rates. Two bisections narrow a range of RATE_STEP to within PRECISION.
RATE_STEP, PRECISION = 1.44, 1.1
MAX_RATE = 4096.0


class _TooManyMisses(Exception):
    """So many requests have missed their targets that the trial has already failed."""


@dataclass(frozen=True)
class LatencyTargets:
    ttft: float  # seconds
    tpot: float  # seconds

    def met_by(self, timing: Timing) -> bool:
        return (
            timing.ttft <= self.ttft
            and timing.tpot <= self.tpot
            and timing.max_gap <= MAX_GAP_FACTOR * self.tpot
        )


async def run_trial(
    server: CompletionsClient, targets: LatencyTargets, timings: list[Timing], rate: float, requests: int
) -> bool:
    """Whether 90% of the requests meet the targets at this rate. It fills `timings` with their timings.

    A long trial stops as soon as it has failed. A short one always finishes, to give the plot a point.
    """
    rng = random.Random(requests)  # every server and rate gets the same lengths and gaps
    misses, completed = 0, True
    gaps = [rng.expovariate(1) for _ in range(requests)]
    timings.clear()

    async def send(prompt_tokens: int, tokens: int) -> None:
        nonlocal misses
        try:
            timings.append(await server.complete(random_prompt(prompt_tokens), tokens))
            met = targets.met_by(timings[-1])
        except KvbatonError as error:
            if error.code is not Code.UNAVAILABLE:
                raise
            met = False
        misses += not met
        if misses > requests / 10 and requests > PROBE_REQUESTS:
            raise _TooManyMisses

    try:
        async with asyncio.TaskGroup() as tasks:
            clock = asyncio.get_running_loop().time
            due, scale = clock(), requests / rate / sum(gaps)  # so that the rate is exact, not just expected
            for gap in gaps:
                tasks.create_task(send(rng.randint(128, 896), rng.randint(32, 160)))
                due += gap * scale
                await asyncio.sleep(due - clock())
    except* _TooManyMisses:
        completed = False
    if completed:
        server.attainment[rate] = 1 - misses / requests
    print(f"  {rate:.2f} requests/s: {misses} of {len(timings)} requests missed", file=sys.stderr)
    await server.complete(random_prompt(16), 1)  # returns once the server has worked off its queue
    return misses <= requests / 10


async def find_max_rate(
    trial: Callable[[float, int], Awaitable[bool]], rate: float, requests: int, min_rate: float = 0.1
) -> float:
    """Brackets the rate with short trials, then steps down until a full one confirms it. 0 if none does."""
    met, missed = 0.0, math.inf
    while min_rate <= rate <= MAX_RATE and missed > met * PRECISION:
        if await trial(rate, min(PROBE_REQUESTS, requests)):
            met = rate
        else:
            missed = rate
        rate = met * RATE_STEP if missed == math.inf else math.sqrt(met * missed) or missed / RATE_STEP
    while met >= min_rate:
        if await trial(met, requests):
            return met
        met /= PRECISION
    return 0.0
