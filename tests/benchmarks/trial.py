"""`python -m tests.benchmarks.trial MODEL PREFILL_RATE RATE [FLAG...]` runs one full goodput trial.

It is for a model on which the whole search takes many hours. PREFILL_RATE scales the latency targets, RATE
is in requests a second, and the flags go to `serve`. The trial stops as soon as it has failed.
"""

import asyncio
import sys
from statistics import median

from kvbaton.bench.client import CompletionsClient, open_session, random_prompt
from kvbaton.bench.goodput import LatencyTargets, replay
from kvbaton.bench.traffic import RandomTraffic, with_prompts
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh

REQUESTS = 200


async def measure(url, targets, rate):
    async with open_session() as session:
        server = CompletionsClient(session, url, None)
        await server.complete(random_prompt(32), 8)
        report("idle", prefill=512 / (await server.complete(random_prompt(512), 1)).ttft)
        arrivals = with_prompts(RandomTraffic().requests(REQUESTS, rate))
        trial = await replay(server.complete, targets, arrivals, max_misses=REQUESTS / 10)
    report(
        f"{rate} requests/s {'passed' if trial.passed else 'failed'}, {trial}",
        late_first_tokens=sum(t.ttft > targets.ttft for t in trial.timings),
        slow_streams=sum(t.tpot > targets.tpot for t in trial.timings),
        median_first_token=median(t.ttft for t in trial.timings),
        median_pause=median(t.max_gap for t in trial.timings),
    )


if __name__ == "__main__":
    model, prefill_rate, rate, *flags = sys.argv[1:]
    targets = LatencyTargets(2, 0.05).scaled_to(float(prefill_rate))
    flags += ["--ttft-target", targets.ttft, "--tpot-target", targets.tpot, "--draft-tokens", 0]
    with Mesh(model, *flags) as mesh:
        asyncio.run(measure(mesh.http, targets, float(rate)))
