"""Conversations and system prompts, which measure the prefix cache."""

import asyncio
from collections.abc import Sequence
from statistics import median

from kvbaton.bench.client import CompletionsClient, Timing, message, random_prompt
from kvbaton.bench.texts.everyday import CONVERSATION, QUESTIONS, SYSTEM_PROMPT
from kvbaton.bench.workloads.figures import Measurements, later_times
from kvbaton.bench.workloads.options import WorkloadOptions
from kvbaton.common.errors import KvbatonError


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
    return {"resent tokens cached, %": 100 * cached / resent} | later_times(later_turns)


async def chat_turns(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """As `turns`, through the chat API. A template may write an earlier answer in other tokens than were
    sampled, so a turn can only count on a cached prefix up to the end of the last turn's messages."""
    later_turns: list[Timing] = []
    reusable: list[int] = []  # tokens, for each of those

    async def converse(number: int) -> None:
        first, *others = CONVERSATION
        messages = [message("user", f"{number}. {server.with_reference(first)}")]
        timing = await server.chat(messages, max_tokens=64)
        for text in others:
            history = await server.history_tokens(messages) or timing.prompt_tokens
            messages += [message("assistant", timing.content), message("user", text)]
            later_turns.append(timing := await server.chat(messages, max_tokens=64))
            reusable.append(history)

    await asyncio.gather(*map(converse, range(8)))
    return {"history cached, %": _percent_cached(later_turns, reusable)} | later_times(later_turns)


async def system_prompt(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    """Requests that share only that. A hybrid model's server learns from the second where they part."""

    async def ask(system: str, question: str) -> Timing:
        return await server.chat([message("system", system), message("user", question)], max_tokens=16)

    shared = server.with_reference(SYSTEM_PROMPT)
    first, _second, *later = [await ask(shared, question) for question in QUESTIONS]
    # Some templates refuse a lone system message, and others put in their own if there is none.
    tokens = first.prompt_tokens - (await ask(".", QUESTIONS[0])).prompt_tokens + 1
    return {
        "system prompt cached, %": _percent_cached(later, [tokens] * len(later)),
        "uncached first token, ms": 1000 * first.ttft,
        "later first token median, ms": 1000 * median(timing.ttft for timing in later),
    }


def _percent_cached(timings: Sequence[Timing], reusable: Sequence[int]) -> float:
    """Of so many leading tokens of each prompt."""
    return 100 * sum(min(t.cached_tokens, n) for t, n in zip(timings, reusable, strict=True)) / sum(reusable)
