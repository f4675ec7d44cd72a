"""Fixed shapes of random tokens, which measure the kernels and the scheduler."""

import asyncio
import time
from itertools import pairwise
from statistics import fmean, median

from kvbaton.bench.client import TOKEN_IDS, CompletionsClient, random_prompt
from kvbaton.bench.workloads.figures import Measurements, p90, work_done
from kvbaton.bench.workloads.options import WorkloadOptions


async def single(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    timing = await server.complete(random_prompt(128), 128)
    return {"tokens/s after the first": 1 / max(timing.tpot, 1e-9)}


async def prefill(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    return {"prompt tokens/s": 1024 / (await server.complete(random_prompt(1024), 1)).ttft}


async def batch(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    return {"output tokens/s": 32 * 128 / await _time_batch(server, 32, 128, 128)}


async def stall(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """How long a long prompt delays the requests that are already decoding."""
    streams = [server.complete(random_prompt(32), 256) for _ in range(4)]
    *timings, _long = await asyncio.gather(*streams, server.complete_after(0.7, random_prompt(2048), 16))
    return {"longest pause, ms": 1000 * max(timing.max_gap for timing in timings)}


async def hand_off(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """The gap before the second token, which includes any hand-off, beside the usual gap."""
    gaps = [
        1000 * (b - a) for a, b in pairwise((await server.complete(random_prompt(2048), 32)).chunk_times)
    ] or [0]
    return {"first to second token, ms": gaps[0], "later tokens, ms": median(gaps)}


async def shared(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """Each stream adds a token of its own to the prefix, so that no two are the same request."""
    await server.complete(prefix := random_prompt(2048), 1)
    started = time.perf_counter()
    timings = await asyncio.gather(*(server.complete([*prefix, token], 48) for token in TOKEN_IDS[:16]))
    return {"output tokens/s": 16 * 48 / (time.perf_counter() - started)} | work_done(timings)


async def long(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    timing = await server.complete(random_prompt(6000), 48)
    return {"prompt tokens/s": 6000 / timing.ttft, "tokens/s after the first": 1 / max(timing.tpot, 1e-9)}


async def latency(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    shape = (options.batch_size, options.input_len, options.output_len, options.n)
    seconds = [await _time_batch(server, *shape) for _ in range(options.num_iters)]
    return {
        "batch mean, s": fmean(seconds),
        "batch median, s": median(seconds),
        "batch p90, s": p90(seconds),
    }


async def _time_batch(
    server: CompletionsClient, requests: int, prompt_tokens: int, tokens: int, n: int = 1
) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(server.complete(random_prompt(prompt_tokens), tokens, n) for _ in range(requests)))
    return time.perf_counter() - started
