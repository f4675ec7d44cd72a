"""What a plan is for: a model, its traffic and targets, and a budget of some hardware."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from kvbaton.bench.goodput import LatencyTargets
from kvbaton.bench.traffic import BLOCK_TOKENS, TraceTraffic, Traffic
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.settings import ServeSettings
from kvbaton.planner.costs import Platform

MAX_REQUESTS = 20_000  # in a trial


class MeanRequest(NamedTuple):
    prompt: float  # tokens
    uncached: float  # of those, the ones that even an endless prefix cache would lack
    attention_pairs: float  # to compute those
    output: float
    context: float  # of a decode step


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
        return MeanRequest(
            prompt=fmean(each.prompt_tokens for each in requests),
            uncached=fmean(uncached),
            attention_pairs=fmean(
                n * (r.prompt_tokens - n / 2) for r, n in zip(requests, uncached, strict=True)
            ),
            output=fmean(outputs),
            context=fmean([each.prompt_tokens + each.output_tokens / 2 for each in requests], outputs),
        )

    @cached_property
    def longest_request(self) -> int:
        return max(r.prompt_tokens + r.output_tokens for r in self.traffic.requests(MAX_REQUESTS, 1))
