"""Runs workloads against several servers in turn, so that a noisy machine slows them alike."""

import asyncio
import os
import platform
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import asdict
from statistics import median
from typing import Any

from kvbaton.bench.client import CompletionsClient, new_reference, open_session, random_prompt
from kvbaton.bench.workloads import LONG_WORKLOADS, SHORT_WORKLOADS
from kvbaton.bench.workloads.figures import Measurements
from kvbaton.bench.workloads.options import WorkloadOptions
from kvbaton.common.cache_sources import CACHE_SOURCES
from kvbaton.common.errors import KvbatonError, excerpt, first_cause, one_of
from kvbaton.engine.devices import host

# A server may busy-wait for a while after its last request, on cores that the next server needs.
SETTLE_SECONDS = 2


async def compare(
    names: list[str],
    urls: list[str],
    model: str | None,
    api_key: str | None,
    options: WorkloadOptions,
    repeats: int,
) -> dict[str, Any]:
    workloads = SHORT_WORKLOADS | LONG_WORKLOADS
    for name in names:
        if name not in workloads:
            raise KvbatonError(f"There is no workload {excerpt(name)}. Choose {one_of(workloads)}.")
    runs: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    lock = asyncio.Lock()  # it is fair, so the servers alternate

    @asynccontextmanager
    async def turn() -> AsyncIterator[None]:
        async with lock:
            await asyncio.sleep(SETTLE_SECONDS if len(urls) > 1 else 0)
            yield

    async def measure(name: str, server: CompletionsClient, references: list[str]) -> None:
        for reference in references:
            server.begin_run(reference)
            async with nullcontext() if name == "goodput" else turn():  # that takes a turn for each trial
                before = await server.group_totals()
                figures = await workloads[name](server, options)
                figures |= _mesh_figures(name, await server.group_totals() - before)
            for figure, value in figures.items():
                runs[name, figure][server.url].append(value)
                print(f"{name} at {server.url}: {value:,.2f} {figure}", file=sys.stderr)

    async with open_session(api_key) as session:
        servers = [CompletionsClient(session, url, model, turn) for url in urls]
        for server in servers:
            # A warm-up, which also reports an unreachable server early.
            await server.complete(random_prompt(32), 8, temperature=0, top_k=0)
        try:
            for name in names:
                references = [new_reference() for _ in range(repeats if name in SHORT_WORKLOADS else 1)]
                async with asyncio.TaskGroup() as tasks:
                    for server in servers:
                        tasks.create_task(measure(name, server, references))
        except* KvbatonError as errors:
            raise first_cause(errors) from None
        models = {server.url: await server.find_model() for server in servers}
    results = [
        {
            "workload": name,
            "figure": figure,
            "median": {url: median(by_url[url]) for url in urls if url in by_url},
            "runs": dict(by_url),
        }
        for (name, figure), by_url in runs.items()
    ]
    attainment = {server.url: sorted(server.attainment.items()) for server in servers}
    cpu = host.cpu_field("model name") or platform.machine()
    return {
        "client": f"{cpu}, {len(os.sched_getaffinity(0))} cores",
        "models": models,
        "targets": asdict(options.targets),
        "results": results,
        "attainment": attainment,
    }


def _mesh_figures(workload: str, counts: Counter[str]) -> Measurements:
    """From what a kvbaton mesh's groups have counted during a run."""
    figures: Measurements = {}
    if drafted := counts["drafted_tokens"]:
        figures["draft tokens accepted, %"] = 100 * counts["accepted_tokens"] / drafted
    for source in CACHE_SOURCES if workload in ("trace", "turns", "chat-turns", "system-prompt") else ():
        if tokens := counts[f"{source}_hit_tokens"]:
            figures[f"{source} hits, tokens"] = tokens
            figures[f"{source} hits, MB"] = counts[f"{source}_hit_bytes"] / 1e6
    return figures
