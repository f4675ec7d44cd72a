"""Times `single` and `prefill` in turns with the machine's limits: a plain read, and a large product."""

import asyncio
from collections import defaultdict
from statistics import median

import torch

from kvbaton.bench.client import CompletionsClient, open_session, random_prompt
from kvbaton.bench.run import SETTLE_SECONDS
from kvbaton.bench.workloads import kernels
from kvbaton.common.model.config import WHOLE
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.latent_attention import LatentAttention
from kvbaton.planner.costs import recurrence_operations
from kvbaton.selftest.speed import product_rate, read_rate
from tests.benchmarks.faults import report

SINGLE_PROMPT, SINGLE_TOKENS, PREFILL_PROMPT = 128, 128, 1024  # as in `kvbaton bench`
MXFP4_BYTES = 17 / 32  # for a weight


def report_medians(runs):
    for name, values in runs.items():
        report(name, median=median(values), least=min(values), most=max(values))


def step_bytes(config):
    """What a step of `single` must read, and any state that it must write. Only experts may be quantized."""
    cache, (in_experts, used) = config.cache, config.expert_parameters
    weights = 2 * (config.layer_parameters - in_experts + config.vocabulary * config.hidden)
    weights += int(used * (MXFP4_BYTES if config.stored_format else 2))
    cached = cache.bytes_needed(SINGLE_PROMPT + SINGLE_TOKENS // 2, "bfloat16")
    return weights + cached + (cache.state.bytes if cache.state else 0)


def attention_operations(mixer, positions):
    """Latent attention counts as with each head's own keys and values, which takes fewer."""
    pairs = sum(min(position + 1, mixer.window or positions.stop) for position in positions)
    if isinstance(mixer, LatentAttention):
        return pairs * 2 * mixer.heads * (mixer.key_size + mixer.rope_size + mixer.value_size)
    return pairs * mixer.pair_operations


def operations_of(config, positions, samples):
    """For a sequence's tokens at these positions, of which the last `samples` give logits.

    Only those count in the last layer that stores anything, and after it.
    """
    last_storing = max(max(part.layers) for part in config.cache.all_parts)
    operations = (
        len(positions) * recurrence_operations(config) + samples * 2 * config.vocabulary * config.hidden
    )
    for index, layer in enumerate(config.layers):
        rows = positions if index < last_storing else positions[len(positions) - samples :]
        in_experts, used = layer.feed_forward.expert_parameters(WHOLE)
        operations += len(rows) * 2 * (layer.parameters(WHOLE) - in_experts + used)
        operations += attention_operations(layer.mixer, rows)
    return operations


class LargeProduct:
    """In torch's faster dtype."""

    def __init__(self):
        dtypes = (torch.float32, torch.bfloat16)
        self.dtype = max(dtypes, key=lambda each: product_rate(torch.randn(512, 512).to(each)))
        self._squares = [torch.randn(size, size).to(self.dtype) for size in (1024, 2048)]

    def rate(self):
        return max(map(product_rate, self._squares))


def time_beside_limits(mesh, repeats, peers=()):
    config, runs = ModelFiles.open(str(mesh.model)).config, defaultdict(list)
    product, prompt_operations = LargeProduct(), operations_of(config, range(PREFILL_PROMPT), samples=1)
    table = torch.ones(min(step_bytes(config), 2 << 30) // 4)

    async def measure(urls):
        async with open_session() as session:
            servers = {name: CompletionsClient(session, url, None) for name, url in urls.items()}
            for server in servers.values():
                await server.complete(random_prompt(PREFILL_PROMPT), 8)
            for _ in range(repeats):
                await asyncio.sleep(SETTLE_SECONDS)
                read, operations = read_rate(table), product.rate()
                runs["plain read, GB/s"].append(read / 1e9)
                runs[f"large product in {product.dtype}, GFLOP/s"].append(operations / 1e9)
                limits = {
                    kernels.single: read / step_bytes(config),
                    kernels.prefill: PREFILL_PROMPT * operations / prompt_operations,
                }
                for name, server in servers.items():
                    await asyncio.sleep(SETTLE_SECONDS)
                    for workload, limit in limits.items():
                        server.begin_run()
                        (rate,) = (await workload(server, None)).values()
                        runs[f"{name}, {workload.__name__}, tokens/s"].append(rate)
                        runs[f"{name}, {workload.__name__}, of its limit"].append(rate / limit)

    report("work", step_mb=step_bytes(config) / 1e6, prompt_gflop=prompt_operations / 1e9)
    asyncio.run(measure({"kvbaton": mesh.http} | {url: url for url in peers}))
    report_medians(runs)
