"""`python -m tests.benchmarks.arithmetic MODEL WORKLOAD... --url URL...` runs servers in turns, as `bench`.

It adds each one's share of the arithmetic limit: the time that torch's fastest large product would take for
the tokens that were not cached, attention included. It is for `agent`, `rollouts`, `shared` and `long`, whose
prompt alone counts.
"""

import argparse
import asyncio
from collections import defaultdict
from types import SimpleNamespace

from kvbaton.bench.client import CompletionsClient, new_reference, open_session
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
    texts = SimpleNamespace(texts=TextSet.read(options.texts))
    async with open_session() as session:
        servers = [RecordingClient(session, url, None) for url in options.url]
        for workload in options.workloads * options.repeats:
            reference = new_reference()
            for server in servers:
                await asyncio.sleep(SETTLE_SECONDS)
                runs["large product, GFLOP/s"].append((limit := product.rate()) / 1e9)
                server.requests = []
                server.begin_run(reference)
                figures = await SHORT_WORKLOADS[workload](server, texts)
                operations, seconds = operations_and_seconds(config, workload, server.requests)
                for figure, value in (figures | {"of its limit": operations / seconds / limit}).items():
                    runs[f"{workload}, {figure}, {server.url}"].append(value)
    report_medians(dict(sorted(runs.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--url", nargs="+", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--texts", default="held-out")
    asyncio.run(measure(parser.parse_args()))
