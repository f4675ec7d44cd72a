"""Compares meshes in turns: `python -m tests.benchmarks.trial MODEL LOAD... --mesh MESH...`.

A LOAD is one of:
  a number    one goodput trial at so many requests a second. It stops once a fifth have missed.
  full        the same requests, ten at a time, which keeps the cores busy
  a workload  of `kvbaton bench`, such as single, prefill or batch

A MESH is PREFILL+DECODE groups, such as 0+1. With 1+1@FOLDER it runs the checkout in that folder. Other flags
go to `serve`. Each mesh is idle while another is measured.
"""

import argparse
import asyncio
import time
from contextlib import ExitStack
from statistics import fmean, median

from kvbaton.bench.client import CompletionsClient, open_session, random_prompt
from kvbaton.bench.goodput import STOP_SHARE, LatencyTargets, replay
from kvbaton.bench.traffic import RandomTraffic, with_prompts
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh, run

AT_ONCE = 10  # requests, under full load


async def at_rate(server, targets, rate, requests):
    arrivals = with_prompts(RandomTraffic().requests(requests, rate))
    trial = await replay(server.complete, targets, arrivals, STOP_SHARE * requests)
    return {
        "ended": trial.ended,
        "misses": trial.misses,
        "late_first_tokens": sum(t.ttft > targets.ttft for t in trial.timings),
        "slow_streams": sum(t.tpot > targets.tpot for t in trial.timings),
    }, trial.timings


async def under_full_load(server, requests):
    arrivals, timings, start = with_prompts(RandomTraffic().requests(requests, 1)), [], time.perf_counter()

    async def send():
        for each in arrivals:
            timings.append(await server.complete(each.prompt, each.tokens))

    await asyncio.gather(*(send() for _ in range(AT_ONCE)))
    return {"requests_per_s": requests / (time.perf_counter() - start)}, timings


async def measure(name, url, targets, load, requests):
    async with open_session() as session:
        server = CompletionsClient(session, url, None)
        await server.complete(random_prompt(32), 8)
        idle_prefill = 512 / (await server.complete(random_prompt(512), 1)).ttft
        figures, timings = await (
            under_full_load(server, requests)
            if load == "full"
            else at_rate(server, targets, float(load), requests)
        )
    report(
        f"{name} at {load}",
        **figures,
        median_first_token=median(t.ttft for t in timings),
        median_pause_in_targets=median(t.max_gap for t in timings) / targets.tpot,
        handed_off=fmean(t.phases["transfer"] > 0 for t in timings),
        idle_prefill=idle_prefill,
    )


def start(model, spec, flags):
    layout, _, folder = spec.partition("@")
    prefill, decode = layout.split("+")
    checkout = {"cwd": folder, "env": {"PYTHONPATH": folder}} if folder else {}
    return Mesh(model, "--prefill", prefill, "--decode", decode, *flags, **checkout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("loads", nargs="+")
    parser.add_argument("--mesh", nargs="+", default=["1+1"])
    parser.add_argument("--requests", type=int, default=200, help="in a trial, or under full load")
    parser.add_argument("--repeats", type=int, default=3, help="of a workload")
    parser.add_argument(
        "--reference-prefill", type=float, default=2000, help="scales the targets, as in `bench`"
    )
    options, flags = parser.parse_known_args()
    targets = LatencyTargets(2, 0.05).scaled_to(options.reference_prefill)
    flags += ["--ttft-target", targets.ttft, "--tpot-target", targets.tpot, "--draft-tokens", 0]
    with ExitStack() as stack:
        urls = {spec: stack.enter_context(start(options.model, spec, flags)).http for spec in options.mesh}
        for load in options.loads:
            if load == "full" or load[0].isdigit():
                for spec, url in urls.items():
                    asyncio.run(measure(spec, url, targets, load, options.requests))
            else:
                servers = (f"--url={url}" for url in urls.values())
                run("bench", load, "--repeats", options.repeats, *servers, capture_output=False, timeout=None)


if __name__ == "__main__":
    main()
