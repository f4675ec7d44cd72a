"""`python -m tests.benchmarks.saturation MODEL PREFILL_RATE` overloads the default mesh and `--prefill 0`.

They take turns on the same requests, of the `goodput` workload's sizes, at twice the rate they can serve.
It is for a model on which a search for goodput takes hours. PREFILL_RATE scales the latency targets.
"""

import asyncio
import random
import sys
import time
from contextlib import nullcontext

import aiohttp

from kvbaton.bench.client import CompletionsClient, random_prompt
from kvbaton.bench.goodput import MAX_GAP_FACTOR, LatencyTargets
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh

REQUESTS, MEAN_TOKENS = 20, 512 + 96


async def overload(url, targets, prefill_rate):
    rng = random.Random(0)

    async def send(index, prompt_tokens, tokens):
        await asyncio.sleep(index * MEAN_TOKENS / prefill_rate / 2)
        return await server.complete(random_prompt(prompt_tokens), tokens)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        server, started = CompletionsClient(session, url, None, nullcontext), time.monotonic()
        timings = await asyncio.gather(
            *(send(i, rng.randint(128, 896), rng.randint(32, 160)) for i in range(REQUESTS))
        )
    return {
        "seconds": time.monotonic() - started,
        "late_first_tokens": sum(t.ttft > targets.ttft for t in timings),
        "slow_streams": sum(
            t.tpot > targets.tpot or t.max_gap > MAX_GAP_FACTOR * targets.tpot for t in timings
        ),
        "longest_pause": max(t.max_gap for t in timings),
    }


if __name__ == "__main__":
    model, rate = sys.argv[1], float(sys.argv[2])
    targets = LatencyTargets(2, 0.05).scaled_to(rate)
    flags = [
        "--ttft-target",
        targets.ttft,
        "--tpot-target",
        targets.tpot,
        "--kv-blocks",
        900,
        "--draft-tokens",
        0,
    ]
    for prefill in (1, 0, 0, 1):
        with Mesh(model, *flags, "--prefill", prefill) as mesh:
            figures = asyncio.run(overload(mesh.http, targets, rate))
        report(f"--prefill {prefill}", **figures)
