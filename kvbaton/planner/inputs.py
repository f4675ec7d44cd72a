"""Turns the flags of `kvbaton plan` into traffic and a platform."""

import sys
from dataclasses import replace
from pathlib import Path

from kvbaton.bench.trace import read_requests
from kvbaton.bench.traffic import Lengths, RandomTraffic, Request, TraceTraffic
from kvbaton.common.errors import KvbatonError, excerpt, one_of
from kvbaton.planner.datasheets import GPUS, Datasheet
from kvbaton.planner.scenario import MAX_REQUESTS


def random_traffic(prompt_tokens: str | None, output_tokens: str | None, context: int) -> RandomTraffic:
    prompt, output = RandomTraffic.prompt, RandomTraffic.output
    prompt = Lengths.parse(prompt_tokens, "--prompt-tokens") if prompt_tokens else prompt
    output = Lengths.parse(output_tokens, "--output-tokens") if output_tokens else output
    if prompt.most + output.most > context:
        raise KvbatonError(
            f"A request of {prompt.most:,} + {output.most:,} tokens exceeds the context of {context:,}. "
            "Lower --prompt-tokens or --output-tokens."
        )
    return RandomTraffic(prompt, output)


def trace_traffic(path: Path, context: int) -> TraceTraffic:
    """A request that is longer than the context loses the end of its prompt."""

    def cut(each: Request) -> Request:
        output = min(each.output_tokens, max(context - each.prompt_tokens, context // 2))
        return replace(each, prompt_tokens=min(each.prompt_tokens, context - output), output_tokens=output)

    requests = read_requests(path, MAX_REQUESTS)
    if too_long := sum(each.prompt_tokens + each.output_tokens > context for each in requests):
        print(f"{too_long:,} of {len(requests):,} requests are cut to {context:,} tokens.", file=sys.stderr)
    return TraceTraffic([cut(each) for each in requests])


def datasheet(gpu: str | None, figures: dict[str, float | None]) -> Datasheet | None:
    """`figures` replace the named GPU's own. None if nothing is given."""
    given = {name: value for name, value in figures.items() if value is not None}
    if gpu is None and not given:
        return None
    if known := GPUS.get((gpu or "").lower()):
        return replace(known, **given)  # type: ignore[arg-type]
    if len(given) < len(figures):
        raise KvbatonError(
            f"{f'--gpu {excerpt(gpu)} is not known. ' if gpu else ''}Give --gpu {one_of(GPUS)}, or all of "
            "--gpu-memory, --gpu-bandwidth and --gpu-tflops."
        )
    return Datasheet(gpu or "a GPU", **given)
