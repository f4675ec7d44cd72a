"""Checks and uses the planner: `python -m tests.benchmarks.plans NAME [ARGUMENT...]`."""

import asyncio
import json
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from kvbaton.bench.client import CompletionsClient, open_session, random_prompt
from kvbaton.bench.goodput import RATE_STEP, LatencyTargets, highest_passing, run_trial
from kvbaton.bench.traffic import Lengths, RandomTraffic
from kvbaton.planner.trial import TRIAL_TTFTS
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh, run
from tests.support.shapes import SHAPES, write_shape

LAYOUTS = ("1+1", "0+1", "0+2")
WORKLOADS = [("128-896", "32-160"), ("256-512", "4-16"), ("16-64", "32-128")]  # tokens of prompts and answers
TARGETS, KV_BLOCKS = LatencyTargets(4, 0.1), 1024
TRIAL_SECONDS, MIN_REQUESTS = TRIAL_TTFTS * TARGETS.ttft, 100
GPU_WORKLOAD = ["--prompt-tokens", "1000-3000", "--output-tokens", "100-400"]
TPOT_TARGETS = {"8B": (0.05, 0.012), "70B": (0.05, 0.025)}  # a loose one, and a tight one
BUDGETS = [(8, 20), (64, 20), (64, 1.5), (1024, 20)]  # GPUs, and GB/s of KV


def plan(model, *flags):
    started = time.monotonic()
    done = run("plan", model, *flags, "--json", "-", timeout=1800)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["layouts"], time.monotonic() - started


async def measured_goodput(url, traffic, start):
    """A rate that passes while one that is 10% higher fails."""

    async def passes(index):
        rate = start * RATE_STEP**index
        requests = max(round(rate * TRIAL_SECONDS), MIN_REQUESTS)
        return (await run_trial(server, traffic, TARGETS, rate, requests)).passed

    async with open_session() as session:
        server = CompletionsClient(session, url, None)
        return start * RATE_STEP ** await highest_passing(passes, 0, 1)


def accuracy(model, *chosen):
    """Predicted and measured goodput for each layout, on all the workloads or on those with these indices."""
    for prompt, output in [WORKLOADS[int(index)] for index in chosen] or WORKLOADS:
        shared = ["--kv-blocks", KV_BLOCKS, "--ttft-target", TARGETS.ttft, "--tpot-target", TARGETS.tpot]
        workload = ["--prompt-tokens", prompt, "--output-tokens", output]
        traffic = RandomTraffic(Lengths.parse(prompt, ""), Lengths.parse(output, ""))
        for each in plan(model, *shared, *workload, *(f"--layout={layout}" for layout in LAYOUTS))[0]:
            layout, predicted = each["layout"], each["goodput"]
            prefill, decode = layout.split("+")
            with Mesh(model, *shared, "--prefill", prefill, "--decode", decode, "--draft-tokens", 0) as mesh:
                for _ in range(KV_BLOCKS * 16 // 512 * int(decode)):  # to bring the pools into memory
                    mesh.client.generate(random_prompt(512), max_tokens=2)
                measured = asyncio.run(measured_goodput(mesh.http, traffic, predicted))
            print(f"{prompt} / {output}, {layout}: {predicted=:.2f}, {measured=:.2f}", flush=True)


def gpus(*names):
    """The best layout with a prefill pool, and the best without, for Llama 3.1's shapes on H100s."""
    with TemporaryDirectory() as folder:
        for name in names or SHAPES:
            model = write_shape(Path(folder), name)
            for tpot, (budget, bandwidth) in product(TPOT_TARGETS[name], BUDGETS):
                flags = ["--budget", budget, "--kv-bandwidth", bandwidth, "--tpot-target", tpot]
                layouts, seconds = plan(model, "--gpu", "h100", "--top", 1, *GPU_WORKLOAD, *flags)
                report(f"{name}, {tpot} s a token, {budget} GPUs, {bandwidth} GB/s", seconds=seconds)
                for each in layouts:
                    line = "  {layout}: {goodput:.1f} requests/s; {limit}; {meshes} x {routers} routers"
                    print(line.format(**each), each.get("longest_pause"), flush=True)


if __name__ == "__main__":
    {each.__name__: each for each in (accuracy, gpus)}[sys.argv[1]](*sys.argv[2:])
