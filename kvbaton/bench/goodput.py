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
    passed: bool  # 90% of its requests met the targets
    attainment: float  # the share that did, of the requests that ended
    timings: list[Timing]


async def run_trial(server: CompletionsClient, targets: LatencyTargets, rate: float, requests: int) -> Trial:
    """It stops early once twice as many requests have missed as may."""
    rng = random.Random(requests)  # every server and rate gets the same lengths and gaps
    timings, ended, misses = list[Timing](), 0, 0
    gaps = [rng.expovariate(1) for _ in range(requests)]

    async def send(prompt_tokens: int, tokens: int) -> None:
        nonlocal ended, misses
        try:
            timings.append(await server.complete(random_prompt(prompt_tokens), tokens))
            met = targets.met_by(timings[-1])
        except KvbatonError as error:
            if error.code is not Code.UNAVAILABLE:
                raise
            met = False
        ended, misses = ended + 1, misses + (not met)
        if misses > requests / 5:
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
        pass
    print(f"  {server.url}, {rate:.2f} requests/s: {misses} of {ended} requests missed", file=sys.stderr)
    await server.complete(random_prompt(16), 1)  # returns once the server has worked off its queue
    return Trial(misses <= requests / 10, 1 - misses / ended, timings)


async def find_goodput(
    passes: Callable[[float, int], Awaitable[bool]], start: float, requests: int, min_rate: float = 0.1
) -> tuple[float, float]:
    """A rate that passed a full trial, and the next higher one, which failed it. Short trials find where to
    begin. The first is 0 if `min_rate` was reached, and the second is infinite if MAX_RATE was."""

    async def narrow(index: int, stride: int, size: int) -> int:
        """The highest index that passes. Index i is the rate `start * RATE_STEP**i`."""
        passed, failed = None, None
        while passed is None or failed is None or failed - passed > 1:
            if (rate := start * RATE_STEP**index) < min_rate or (
                rate <= MAX_RATE and await passes(rate, size)
            ):
                passed = index
            else:
                failed = index
            if passed is None or failed is None:
                index += stride if failed is None else -stride
            else:
                index = (passed + failed) // 2
        return passed

    # Short trials pass higher rates than full ones do.
    index = await narrow(0, PROBE_STRIDE, PROBE_REQUESTS) - 1 if requests > PROBE_REQUESTS else 0
    rate = start * RATE_STEP ** await narrow(
        index, 1 if requests > PROBE_REQUESTS else PROBE_STRIDE, requests
    )
    return rate if rate >= min_rate else 0, rate * RATE_STEP if rate * RATE_STEP <= MAX_RATE else math.inf
