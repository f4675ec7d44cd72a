"""Figures that several workloads report."""

from collections.abc import Sequence
from statistics import fmean, median

from kvbaton.bench.client import Timing
from kvbaton.common.request_log import PHASES

Measurements = dict[str, float]


def work_done(timings: Sequence[Timing]) -> Measurements:
    """Shows whether two servers did the same work. vLLM reports its cache's hits only if a flag asks."""
    prompts = sum(timing.prompt_tokens for timing in timings)
    figures: Measurements = {"output tokens": sum(t.tokens for t in timings), "prompt tokens": prompts}
    if any(timing.reports_cache for timing in timings):
        figures["prompt tokens computed"] = prompts - sum(timing.cached_tokens for timing in timings)
    return figures


def later_times(later_turns: Sequence[Timing]) -> Measurements:
    return {
        "later first token median, ms": 1000 * median(timing.ttft for timing in later_turns),
        "later turn median, s": median(timing.seconds for timing in later_turns),
    } | mean_phases(later_turns)


def mean_phases(timings: Sequence[Timing]) -> Measurements:
    reported = [timing.phases for timing in timings if timing.phases]
    return {f"mean {phase}, ms": fmean(each[phase] for each in reported) for phase in PHASES if reported}


def p90(values: list[float]) -> float:
    return sorted(values)[-(len(values) // 10) - 1]
