"""`python -m tests.benchmarks.arithmetic MODEL URL WORKLOAD...` gives a mesh's share of the arithmetic limit.

That is the time that torch's fastest large product would take for the operations of the tokens that were not
cached, attention included. It is for `agent`, `rollouts`, `shared` and `long`, whose prompt alone counts.
"""

import argparse
import asyncio
from collections import defaultdict
from types import SimpleNamespace

from kvbaton.bench.client import CompletionsClient, open_session
from kvbaton.bench.run import SETTLE_SECONDS
from kvbaton.bench.texts.sets import TextSet
from kvbaton.bench.workloads import SHORT_WORKLOADS
from kvbaton.common.model.files import ModelFiles
from tests.benchmarks.limits import LargeProduct, operations_of, report_medians


class RecordingClient(CompletionsClient):
    requests: list

    async def _stream(self, route, options):
        self.requests.append((timing := await super()._stream(route, options), options.get("n", 1)))
        return timing


def operations_and_seconds(config, workload, requests):
    if workload == "long":
        ((timing, _),) = requests
        return operations_of(config, range(timing.prompt_tokens), samples=1), timing.ttft
    requests = requests[1:] if workload == "shared" else requests  # its first only fills the cache
    operations = 0
    for timing, n in requests:
        prompt, each = timing.prompt_tokens, round(timing.tokens / n) - 1
        operations += operations_of(config, range(timing.cached_tokens, prompt), samples=1)
        operations += n * operations_of(config, range(prompt, prompt + each), samples=each)
    timings = [timing for timing, _ in requests]
    return operations, max(t.chunk_times[-1] for t in timings) - min(t.sent_at for t in timings)


async def measure(options):
    config, product, runs = ModelFiles.open(options.model).config, LargeProduct(), defaultdict(list)
    async with open_session() as session:
        server = RecordingClient(session, options.url, None)
        for workload in options.workloads * options.repeats:
            await asyncio.sleep(SETTLE_SECONDS)
            runs["large product, GFLOP/s"].append((limit := product.rate()) / 1e9)
            server.requests = []
            server.begin_run()
            await SHORT_WORKLOADS[workload](server, SimpleNamespace(texts=TextSet.read(options.texts)))
            operations, seconds = operations_and_seconds(config, workload, server.requests)
            runs[f"{workload}, GFLOP/s"].append(operations / seconds / 1e9)
            runs[f"{workload}, of its limit"].append(operations / seconds / limit)
    report_medians(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("url")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--texts", default="held-out")
    asyncio.run(measure(parser.parse_args()))
