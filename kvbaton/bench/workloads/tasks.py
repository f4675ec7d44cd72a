"""Real text through the chat API, where caches, drafts and grammars all count."""

import asyncio
import time
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean, median
from typing import NamedTuple

from kvbaton.bench.client import CompletionsClient, Timing, message
from kvbaton.bench.texts.everyday import EDIT_REQUEST, QUESTIONS
from kvbaton.bench.texts.sets import RECORD_INSTRUCTION, TASK_INSTRUCTION, Json, Turn
from kvbaton.bench.workloads.figures import Measurements, work_done
from kvbaton.bench.workloads.options import WorkloadOptions


class TurnKind(NamedTuple):
    max_tokens: int
    is_strict_call: bool = False
    reminder: str = ""  # ends the request


# In rotation: a call, an edit and an explanation. With no reminder, small models answer with another call.
AGENT_TURNS = (
    TurnKind(60, is_strict_call=True),
    TurnKind(250, reminder=" Reply with source code only, starting with ```."),
    TurnKind(60),
)
ROLLOUTS = 8  # of each task
# Servers differ in their defaults: llama.cpp's cut the distribution's tail.
WHOLE_DISTRIBUTION = {"top_k": 0, "top_p": 1, "min_p": 0}


async def chat(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    return await _time_chats(server, QUESTIONS, max_tokens=128, temperature=0.7)


async def edit(server: CompletionsClient, _: WorkloadOptions) -> Measurements:
    return await _time_chats(server, [EDIT_REQUEST], max_tokens=450, temperature=0)


async def agent(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    """The tools are in the system prompt's text and their results in the user's messages, because servers
    render `tools` differently, and some templates not at all."""
    system = message("system", server.with_reference(options.texts.system_prompt))
    strict_call = _strict(server, options.texts.call_schema)
    timings: list[Timing] = []

    async def converse(turns: Sequence[Turn]) -> None:
        messages = [system]
        for turn, kind in zip(turns, cycle(AGENT_TURNS)):
            messages.append(message("user", turn.text + kind.reminder))
            constraint = strict_call if kind.is_strict_call else {}
            timing = await server.chat(messages, max_tokens=kind.max_tokens, temperature=0, **constraint)
            timings.append(timing)
            messages.append(message("assistant", timing.content))

    started = time.perf_counter()
    await asyncio.gather(*map(converse, options.texts.conversations))
    turn = {"turn median, s": median(timing.seconds for timing in timings)}
    return _output_rate(timings, started) | turn | work_done(timings)


async def rollouts(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    """llama.cpp's servers refuse `n`, so they get a request for each choice."""
    n = 1 if await server.is_llama_cpp() else ROLLOUTS
    system = message("system", server.with_reference(TASK_INSTRUCTION))
    # llama.cpp gives no logprobs at all with no alternatives.
    sampling = {"max_tokens": 128, "temperature": 0.8, "top_logprobs": 1} | WHOLE_DISTRIBUTION
    started = time.perf_counter()
    timings = await asyncio.gather(
        *(
            server.chat([system, message("user", task)], n=n, logprobs=True, **sampling)
            for task in options.texts.tasks
            for _ in range(ROLLOUTS // n)
        )
    )
    return _output_rate(timings, started) | {"requests": len(timings)} | work_done(timings)


async def schema(server: CompletionsClient, options: WorkloadOptions) -> Measurements:
    system = message("system", server.with_reference(RECORD_INSTRUCTION))
    timings = [
        await server.chat(
            [system, message("user", record.text)],
            max_tokens=160,
            temperature=0,
            **_strict(server, record.schema),
        )
        for record in options.texts.records
    ]
    return {"an answer, s": fmean(timing.seconds for timing in timings)} | work_done(timings)


async def _time_chats(server: CompletionsClient, questions: Sequence[str], **options: float) -> Measurements:
    """One at a time."""
    started = time.perf_counter()
    timings = [
        await server.chat([message("user", q)], seed=seed, **options) for seed, q in enumerate(questions)
    ]
    return _output_rate(timings, started)


def _output_rate(timings: Sequence[Timing], started: float) -> Measurements:
    return {"output tokens/s": sum(timing.tokens for timing in timings) / (time.perf_counter() - started)}


def _strict(server: CompletionsClient, json_schema: Json) -> Json:
    """The description keeps a run from finding an earlier run's compiled grammar."""
    described = json_schema | {"description": server.with_reference("The answer.")}
    wrapper = {"name": "answer", "strict": True, "schema": described}
    return {"response_format": {"type": "json_schema", "json_schema": wrapper}}
