"""`batch` over four LoRA adapters and over none: `python -m tests.benchmarks.adapters [MODEL [RUNS]]`."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

from kvbaton.bench.client import CompletionsClient, random_prompt
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh
from tests.support.tiny import REAL_MODEL, write_adapter

NAMES = ["a", "b", "c", "d"]


async def batch(mesh, models):
    async with aiohttp.ClientSession() as session:
        clients, started = (
            [CompletionsClient(session, mesh.http, model) for model in models],
            time.perf_counter(),
        )
        await asyncio.gather(
            *(clients[i % len(clients)].complete(random_prompt(128), 128) for i in range(32))
        )
        return 32 * 128 / (time.perf_counter() - started)


def main(model=REAL_MODEL, runs=5):
    """The base model has a mesh of its own, with no adapters. The two take turns."""
    with tempfile.TemporaryDirectory() as folder:
        flags = []
        for seed, name in enumerate(NAMES):
            flags += [
                "--lora",
                f"{name}={write_adapter(Path(folder, name), model, seed, r=16, lora_alpha=1)}",
            ]
        common = [model, "--draft-tokens", 0, "--kv-blocks", 600]
        with Mesh(*common) as base, Mesh(*common, *flags) as adapted:
            turns = [
                (asyncio.run(batch(base, [None])), asyncio.run(batch(adapted, NAMES)))
                for _ in range(int(runs))
            ]
    for without, adapters in turns:
        report("run", base=without, adapters=adapters)
    report("median", percent=median(100 * adapters / without for without, adapters in turns))


if __name__ == "__main__":
    main(*sys.argv[1:])
