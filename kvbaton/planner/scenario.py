"""What a plan is for: a model, its traffic and targets, and a budget of some hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from kvbaton.bench.goodput import LatencyTargets
from kvbaton.bench.traffic import BLOCK_TOKENS, TraceTraffic, Traffic
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.settings import ServeSettings
from kvbaton.engine.sharding import Layout
from kvbaton.planner.costs import GroupCosts, Platform, kv_share

MAX_REQUESTS = 20_000  # in a trial


class MeanRequest(NamedTuple):
    prompt: float  # tokens
    uncached: float  # of those, the ones that even an endless prefix cache would lack
    attention_pairs: float  # to compute those
    output: float
    context: float  # of a decode step
    # The shares of KV that are within the windows. Each is 1 for a model that has none.
    context_share: float  # of what a stream holds and reads
    pair_share: float  # of a prompt's attention pairs
    hand_off_share: float  # of the uncached tokens


@dataclass(frozen=True)
class Scenario:
    config: ModelConfig
    settings: ServeSettings  # all but the layout
    platform: Platform
    budget: int  # cores or devices
    traffic: Traffic
    rate: float | None  # requests a second that the mesh is to serve
    requests: int  # the least in a trial

    @property
    def targets(self) -> LatencyTargets:
        return LatencyTargets(self.settings.ttft_target, self.settings.tpot_target)

    @property
    def on_cpus(self) -> bool:
        return self.platform.kind == "cpu"

    @cached_property
    def mean(self) -> MeanRequest:
        count = len(self.traffic.trace) if isinstance(self.traffic, TraceTraffic) else MAX_REQUESTS
        requests, seen, uncached = self.traffic.requests(count, 1), set[object](), []
        for each in requests:
            cached = BLOCK_TOKENS * len(seen.intersection(each.hash_ids))
            uncached.append(max(each.prompt_tokens - cached, 1))
            seen.update(each.hash_ids)
        outputs = [each.output_tokens for each in requests]
        contexts = [each.prompt_tokens + each.output_tokens / 2 for each in requests]
        middles = [each.prompt_tokens - n / 2 for each, n in zip(requests, uncached, strict=True)]

        def share(lengths: Sequence[float], weights: Sequence[float] | None = None) -> float:
            return fmean([n * kv_share(self.config, n) for n in lengths], weights) / fmean(lengths, weights)

        return MeanRequest(
            prompt=fmean(each.prompt_tokens for each in requests),
            uncached=fmean(uncached),
            attention_pairs=fmean(n * middle for n, middle in zip(uncached, middles, strict=True)),
            output=fmean(outputs),
            context=fmean(contexts, outputs),
            context_share=share(contexts, outputs),
            pair_share=share(middles, uncached),
            hand_off_share=share(uncached),
        )

    def group_costs(self, layout: Layout, cores: float = 1) -> GroupCosts:
        """The platform's, less the attention that windows save at this traffic's lengths."""
        group, mean = self.platform.group_costs(self.config, layout, cores), self.mean
        read, pair = group.costs.kv_read * mean.context_share, group.costs.attention_pair * mean.pair_share
        return replace(group, costs=replace(group.costs, kv_read=read, attention_pair=pair))

    @cached_property
    def longest_request(self) -> int:
        return max(r.prompt_tokens + r.output_tokens for r in self.traffic.requests(MAX_REQUESTS, 1))
