"""The highest request rate at which nine requests in ten meet their latency targets."""

import asyncio
import math
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvbaton.bench.server import Server, Timing, random_prompt
from kvbaton.common.errors import Code, KvbatonError

LONGEST_PAUSE = 5  # times the target for a token
PROBE_REQUESTS = 50
STRIDE, PRECISION = 1.44, 1.1  # two halvings take the one to within the other
HIGHEST_RATE = 4096.0


class _Missed(Exception):
    """Too many requests have missed for the rest to matter."""


@dataclass(frozen=True)
class Targets:
    first_token: float  # seconds
    per_token: float

    def met_by(self, timing: Timing) -> bool:
        return (
            timing.first_token <= self.first_token
            and timing.per_token <= self.per_token
            and timing.longest_pause <= LONGEST_PAUSE * self.per_token
        )


async def sustains(
    server: Server, targets: Targets, timings: list[Timing], rate: float, requests: int
) -> bool:
    """Leaves the trial's requests in `timings`. A short trial runs to its end, for a point of the plot."""
    rng = random.Random(requests)  # every server and rate gets the same lengths and gaps
    misses, whole = 0, True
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
            raise _Missed

    try:
        async with asyncio.TaskGroup() as tasks:
            clock = asyncio.get_running_loop().time
            due, scale = clock(), requests / rate / sum(gaps)  # so that the rate is exact, not just expected
            for gap in gaps:
                tasks.create_task(send(rng.randint(128, 896), rng.randint(32, 160)))
                due += gap * scale
                await asyncio.sleep(due - clock())
    except* _Missed:
        whole = False
    if whole:
        server.attainment[rate] = 1 - misses / requests
    print(f"  {rate:.2f} requests/s: {misses} of {len(timings)} requests missed", file=sys.stderr)
    await server.complete(random_prompt(16), 1)  # returns once the server has worked off its queue
    return misses <= requests / 10


async def highest_rate(
    trial: Callable[[float, int], Awaitable[bool]], rate: float, requests: int, lowest: float = 0.1
) -> float:
    """Brackets the rate with short trials, then steps down until a full one confirms it. 0 if none does."""
    met, missed = 0.0, math.inf
    while lowest <= rate <= HIGHEST_RATE and missed > met * PRECISION:
        if await trial(rate, min(PROBE_REQUESTS, requests)):
            met = rate
        else:
            missed = rate
        rate = met * STRIDE if missed == math.inf else math.sqrt(met * missed) or missed / STRIDE
    while met >= lowest:
        if await trial(met, requests):
            return met
        met /= PRECISION
    return 0.0
