"""The workloads. Each makes one run against one server, and returns named measurements."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from kvbaton.bench.client import CompletionsClient, Timing, random_prompt
from kvbaton.bench.goodput import LatencyTargets, Trial, find_goodput, run_trial
from kvbaton.bench.texts import CONVERSATION, EDIT_REQUEST, QUESTIONS, SYSTEM_PROMPT
from kvbaton.bench.trace import read_trace
from kvbaton.bench.traffic import Traffic
from kvbaton.common.errors import KvbatonError
from kvbaton.common.request_log import PHASES

Measurements = dict[str, float]


@dataclass(frozen=True)
class WorkloadOptions:
    """The flags of `kvbaton bench` that configure workloads."""

    input_len: int
    output_len: int
    batch_size: int
    n: int
    num_iters: int
    rate: float
    min_rate: float
    targets: LatencyTargets
    traffic: Traffic
    requests: int
    trace: Path | None
    stretch: float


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
    *timings, _long = await asyncio.gather(*streams, _complete_after(0.7, server, random_prompt(2048), 16))
    return {"longest pause, ms": 1000 * max(timing.max_gap for timing in timings)}


async def chat(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    return await _time_chats(server, QUESTIONS, max_tokens=128, temperature=0.7)


async def edit(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    return await _time_chats(server, [EDIT_REQUEST], max_tokens=450, temperature=0)


async def goodput(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    """Each trial is a turn of its own, so that all servers' searches advance together."""
    full_trials: dict[float, Trial] = {}

    async def passes(rate: float, requests: int) -> bool:
        async with server.turn():
            trial = await run_trial(server, options.traffic, options.targets, rate, requests)
        if requests == options.requests:
            full_trials[rate], server.attainment[rate] = trial, trial.attainment
        return trial.passed

    passed, failed = await find_goodput(passes, options.rate, options.requests, options.min_rate)
    interval = {"requests/s on target": passed} | (
        {"requests/s off target": failed} if failed < math.inf else {}
    )
    return interval | _mean_phases(full_trials[passed].timings if passed else [])


async def hand_off(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """The gap before the second token, which includes any hand-off, beside the usual gap."""
    gaps = [
        1000 * (b - a) for a, b in pairwise((await server.complete(random_prompt(2048), 32)).chunk_times)
    ] or [0]
    return {"first to second token, ms": gaps[0], "later tokens, ms": median(gaps)}


async def trace(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    if options.trace is None:
        raise KvbatonError("The trace workload needs --trace FILE.")
    arrivals = read_trace(options.trace, options.requests)
    timings = await asyncio.gather(
        *(_complete_after(a.at * options.stretch, server, a.prompt, a.tokens) for a in arrivals)
    )
    ttfts = [1000 * timing.ttft for timing in timings]
    return {
        "prompt tokens cached, %": 100
        * sum(t.cached_tokens for t in timings)
        / sum(len(a.prompt) for a in arrivals),
        "first token median, ms": median(ttfts),
        "first token p90, ms": _p90(ttfts),
    } | _mean_phases(timings)


async def turns(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """Eight conversations at once. Each of six turns resends the history, adds 100 tokens and gets 150."""
    later_turns: list[Timing] = []
    resent = 0

    async def converse() -> None:
        nonlocal resent
        history: list[int] = []
        for _ in range(6):
            timing = await server.complete(prompt := history + random_prompt(100), 150, return_token_ids=True)
            if len(timing.token_ids) != timing.tokens:
                raise KvbatonError(f"{server.url} must honour return_token_ids for the turns workload.")
            later_turns.extend([timing] * bool(history))
            resent, history = resent + len(history), prompt + timing.token_ids

    await asyncio.gather(*(converse() for _ in range(8)))
    cached = sum(timing.cached_tokens for timing in later_turns)
    return {"resent tokens cached, %": 100 * cached / resent} | _later_times(later_turns)


async def chat_turns(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """As `turns`, through the chat API. A template may write an earlier answer in other tokens than were
    sampled, so a turn can only count on a cached prefix up to the end of the last turn's messages."""
    later_turns: list[Timing] = []
    reusable: list[int] = []  # tokens, for each of those

    async def converse() -> None:
        first, *others = CONVERSATION
        messages = [_message("user", _with_reference(first))]
        timing = await server.chat(messages, max_tokens=64)
        for text in others:
            history = await server.history_tokens(messages) or _prompt_tokens(server, timing)
            messages += [_message("assistant", timing.content), _message("user", text)]
            later_turns.append(timing := await server.chat(messages, max_tokens=64))
            reusable.append(history)

    await asyncio.gather(*(converse() for _ in range(8)))
    return {"history cached, %": _percent_cached(later_turns, reusable)} | _later_times(later_turns)


async def system_prompt(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """Requests that share only that. A hybrid model's server learns from the second where they part."""

    async def ask(system: str, question: str) -> Timing:
        return await server.chat([_message("system", system), _message("user", question)], max_tokens=16)

    shared = _with_reference(SYSTEM_PROMPT)
    first, _second, *later = [await ask(shared, question) for question in QUESTIONS]
    # Some templates refuse a lone system message, and others put in their own if there is none.
    tokens = _prompt_tokens(server, first) - _prompt_tokens(server, await ask(".", QUESTIONS[0])) + 1
    return {
        "system prompt cached, %": _percent_cached(later, [tokens] * len(later)),
        "uncached first token, ms": 1000 * first.ttft,
        "later first token median, ms": 1000 * median(timing.ttft for timing in later),
    }


async def latency(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    shape = (options.batch_size, options.input_len, options.output_len, options.n)
    seconds = [await _time_batch(server, *shape) for _ in range(options.num_iters)]
    return {
        "batch mean, s": fmean(seconds),
        "batch median, s": median(seconds),
        "batch p90, s": _p90(seconds),
    }


async def _time_batch(
    server: CompletionsClient, requests: int, prompt_tokens: int, tokens: int, n: int = 1
) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(server.complete(random_prompt(prompt_tokens), tokens, n) for _ in range(requests)))
    return time.perf_counter() - started


async def _time_chats(server: CompletionsClient, questions: Sequence[str], **options: float) -> Measurements:
    """One at a time. The salt keeps a run from finding an earlier run's prompts in the prefix cache."""
    started, salt = time.perf_counter(), secrets.token_hex(8)
    timings = [
        await server.chat([_message("user", q)], seed=seed, cache_salt=salt, **options)
        for seed, q in enumerate(questions)
    ]
    return {"output tokens/s": sum(timing.tokens for timing in timings) / (time.perf_counter() - started)}


async def _complete_after(
    seconds: float, server: CompletionsClient, prompt: list[int], tokens: int
) -> Timing:
    await asyncio.sleep(seconds)
    return await server.complete(prompt, tokens)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _with_reference(text: str) -> str:
    """It is then in no prefix cache, even of a server that has no cache_salt."""
    return f"Reference {secrets.token_hex(4)}. {text}"


def _prompt_tokens(server: CompletionsClient, timing: Timing) -> int:
    if not timing.prompt_tokens:
        raise KvbatonError(f"{server.url} reported no usage. It must honour stream_options.include_usage.")
    return timing.prompt_tokens


def _percent_cached(timings: Sequence[Timing], reusable: Sequence[int]) -> float:
    """Of so many leading tokens of each prompt."""
    return 100 * sum(min(t.cached_tokens, n) for t, n in zip(timings, reusable, strict=True)) / sum(reusable)


def _later_times(later_turns: Sequence[Timing]) -> Measurements:
    return {
        "later first token median, ms": 1000 * median(timing.ttft for timing in later_turns),
        "later turn median, s": median(timing.chunk_times[-1] - timing.sent_at for timing in later_turns),
    } | _mean_phases(later_turns)


def _mean_phases(timings: Sequence[Timing]) -> Measurements:
    reported = [timing.phases for timing in timings if timing.phases]
    return {f"mean {phase}, ms": fmean(each[phase] for each in reported) for phase in PHASES if reported}


def _p90(values: list[float]) -> float:
    return sorted(values)[-(len(values) // 10) - 1]


Workload = Callable[[CompletionsClient, WorkloadOptions], Awaitable[Measurements]]
SHORT_WORKLOADS: dict[str, Workload] = {
    "single": single,
    "prefill": prefill,
    "batch": batch,
    "stall": stall,
    "hand-off": hand_off,
    "chat": chat,
    "edit": edit,
}
# These take many samples in one run, so --repeats does not apply to them.
LONG_WORKLOADS: dict[str, Workload] = {
    "goodput": goodput,
    "trace": trace,
    "turns": turns,
    "chat-turns": chat_turns,
    "system-prompt": system_prompt,
    "latency": latency,
}
