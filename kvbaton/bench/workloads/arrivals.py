"""Requests that arrive at set times, whether or not the server keeps up."""

import asyncio
import math
from statistics import median

from kvbaton.bench.client import CompletionsClient
from kvbaton.bench.goodput import Trial, find_goodput, run_trial
from kvbaton.bench.trace import read_trace
from kvbaton.bench.workloads.figures import Measurements, mean_phases, p90
from kvbaton.bench.workloads.options import WorkloadOptions
from kvbaton.common.errors import KvbatonError


async def goodput(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    """Each trial is a turn of its own, so that all servers' searches advance together."""
    full_trials: dict[float, Trial] = {}

    async def passes(rate: float, requests: int) -> bool:
        async with server.turn():
            server.begin_run()
            trial = await run_trial(server, options.traffic, options.targets, rate, requests)
        if requests == options.requests:
            full_trials[rate], server.attainment[rate] = trial, trial.attainment
        return trial.passed

    passed, failed = await find_goodput(passes, options.rate, options.requests, options.min_rate)
    interval = {"requests/s on target": passed} | (
        {"requests/s off target": failed} if failed < math.inf else {}
    )
    return interval | mean_phases(full_trials[passed].timings if passed else [])


async def trace(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    if options.trace is None:
        raise KvbatonError("The trace workload needs --trace FILE.")
    arrivals = read_trace(options.trace, options.requests)
    timings = await asyncio.gather(
        *(server.complete_after(a.at * options.stretch, a.prompt, a.tokens) for a in arrivals)
    )
    ttfts = [1000 * timing.ttft for timing in timings]
    return {
        "prompt tokens cached, %": 100
        * sum(t.cached_tokens for t in timings)
        / sum(len(a.prompt) for a in arrivals),
        "first token median, ms": median(ttfts),
        "first token p90, ms": p90(ttfts),
    } | mean_phases(timings)
