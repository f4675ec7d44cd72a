"""Each workload is one run against one server, and gives named figures."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from kvbaton.bench.goodput import Targets, highest_rate, sustains
from kvbaton.bench.server import PHASES, Server, Timing, random_prompt
from kvbaton.bench.trace import read_trace
from kvbaton.common.errors import KvbatonError

Figures = dict[str, float]


@dataclass(frozen=True)
class Plan:
    """The flags of the workloads that take any."""

    input_len: int
    output_len: int
    batch_size: int
    n: int
    num_iters: int
    rate: float
    min_rate: float
    targets: Targets
    requests: int
    trace: Path | None
    stretch: float


async def single(server: Server, _: Plan) -> Figures:
    timing = await server.complete(random_prompt(128), 128)
    return {"tokens/s after the first": 1 / max(timing.per_token, 1e-9)}


async def prefill(server: Server, _: Plan) -> Figures:
    return {"prompt tokens/s": 1024 / (await server.complete(random_prompt(1024), 1)).first_token}


async def batch(server: Server, _: Plan) -> Figures:
    return {"output tokens/s": 32 * 128 / await _at_once(server, 32, 128, 128)}


async def stall(server: Server, _: Plan) -> Figures:
    streams = [server.complete(random_prompt(32), 256) for _ in range(4)]
    *timings, _long = await asyncio.gather(*streams, _after(0.7, server, random_prompt(2048), 16))
    return {"longest pause, ms": 1000 * max(timing.longest_pause for timing in timings)}


async def goodput(server: Server, plan: Plan) -> Figures:
    last: list[Timing] = []
    trial = partial(sustains, server, plan.targets, last)
    rate = await highest_rate(trial, plan.rate, plan.requests, plan.min_rate)
    return {"requests/s on target": rate} | _phases(last)


async def hand_off(server: Server, _: Plan) -> Figures:
    gaps = [1000 * (b - a) for a, b in pairwise((await server.complete(random_prompt(2048), 32)).chunks)] or [
        0
    ]
    return {"first to second token, ms": gaps[0], "later tokens, ms": median(gaps)}


async def trace(server: Server, plan: Plan) -> Figures:
    if plan.trace is None:
        raise KvbatonError("The trace workload needs --trace FILE.")
    arrivals = read_trace(plan.trace, plan.requests)
    timings = await asyncio.gather(
        *(_after(a.at * plan.stretch, server, a.prompt, a.tokens) for a in arrivals)
    )
    waits = [1000 * timing.first_token for timing in timings]
    return {
        "prompt tokens cached, %": 100
        * sum(t.cached_tokens for t in timings)
        / sum(len(a.prompt) for a in arrivals),
        "first token median, ms": median(waits),
        "first token p90, ms": _p90(waits),
    } | _phases(timings)


async def latency(server: Server, plan: Plan) -> Figures:
    shape = (plan.batch_size, plan.input_len, plan.output_len, plan.n)
    seconds = [await _at_once(server, *shape) for _ in range(plan.num_iters)]
    return {
        "batch mean, s": fmean(seconds),
        "batch median, s": median(seconds),
        "batch p90, s": _p90(seconds),
    }


async def _at_once(server: Server, requests: int, prompt_tokens: int, tokens: int, n: int = 1) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(server.complete(random_prompt(prompt_tokens), tokens, n) for _ in range(requests)))
    return time.perf_counter() - started


async def _after(seconds: float, server: Server, prompt: list[int], tokens: int) -> Timing:
    await asyncio.sleep(seconds)
    return await server.complete(prompt, tokens)


def _phases(timings: Sequence[Timing]) -> Figures:
    told = [timing.phases for timing in timings if timing.phases]
    return {f"mean {phase}, ms": fmean(each[phase] for each in told) for phase in PHASES if told}


def _p90(values: list[float]) -> float:
    return sorted(values)[-(len(values) // 10) - 1]


Workload = Callable[[Server, Plan], Awaitable[Figures]]
SHORT: dict[str, Workload] = {
    "single": single,
    "prefill": prefill,
    "batch": batch,
    "stall": stall,
    "hand-off": hand_off,
}
LONG: dict[str, Workload] = {"goodput": goodput, "trace": trace, "latency": latency}  # these repeat within
