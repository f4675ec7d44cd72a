"""Reads a trace in Mooncake's format, scaled down to suit a small model."""

import random
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from kvbaton.bench.client import random_prompt
from kvbaton.common.errors import KvbatonError, first_validation_error

BLOCK_TOKENS = 512  # the prompt tokens that one hash id stands for in the trace
PROMPT_DIVISOR, OUTPUT_DIVISOR, MAX_PROMPT_TOKENS = 16, 4, 4096


class _Line(BaseModel, allow_inf_nan=False):
    timestamp: NonNegativeFloat  # ms
    input_length: NonNegativeInt
    output_length: NonNegativeInt
    hash_ids: list[int]


@dataclass(frozen=True)
class Arrival:
    at: float  # seconds after the first request
    prompt: list[int]
    tokens: int


def read_trace(path: Path, max_requests: int) -> list[Arrival]:
    """Equal hash ids become equal tokens. The tokens differ on each call, so a replay starts uncached."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KvbatonError(f"--trace cannot be read as UTF-8 text: {error}.") from None
    numbered = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    lines = sorted((_parse(path, *line) for line in numbered[:max_requests]), key=lambda line: line.timestamp)
    if not lines:
        raise KvbatonError(f"{path} has no requests.")
    salt, arrivals = random.getrandbits(64), []
    for line in lines:
        length = max(min(line.input_length // PROMPT_DIVISOR, MAX_PROMPT_TOKENS), 1)
        size = BLOCK_TOKENS // PROMPT_DIVISOR
        ids = line.hash_ids[: -(-length // size)]
        prompt = [token for id in ids for token in random_prompt(size, random.Random(f"{salt} {id}"))][
            :length
        ]
        prompt += random_prompt(length - len(prompt))
        at = (line.timestamp - lines[0].timestamp) / 1000
        arrivals.append(Arrival(at, prompt, max(line.output_length // OUTPUT_DIVISOR, 1)))
    return arrivals


def _parse(path: Path, number: int, line: str) -> _Line:
    try:
        return _Line.model_validate_json(line)
    except ValidationError as error:
        problem = ": ".join(filter(None, first_validation_error(error)))
        wanted = "Each line is a JSON object with timestamp, input_length, output_length and hash_ids."
        raise KvbatonError(f"{path}, line {number}: {problem}. {wanted}") from None
