"""The requests that a server is sent: random ones, or those of a trace."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Protocol, Self

from kvbaton.bench.client import random_prompt
from kvbaton.common.errors import KvbatonError, excerpt

BLOCK_TOKENS = 512  # the prompt tokens that one hash id of a trace stands for


@dataclass(frozen=True)
class Request:
    at: float  # seconds after the first request
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[object, ...] = ()  # of its prompt's blocks. Equal ids stand for equal tokens.


@dataclass(frozen=True)
class Arrival:
    """A request with its prompt."""

    at: float
    prompt: list[int]
    tokens: int


class Traffic(Protocol):
    def requests(self, count: int, rate: float) -> list[Request]:
        """So many, at exactly this mean rate a second. Only their times depend on the rate."""


class Lengths(NamedTuple):
    """Numbers of tokens, of which each is equally likely."""

    least: int
    most: int

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        found = re.fullmatch(r"\s*(\d{1,8})\s*(?:[-\u2013]\s*(\d{1,8})\s*)?", text)
        if found and 0 < int(found[1]) <= int(found[2] or found[1]):
            return cls(int(found[1]), int(found[2] or found[1]))
        raise KvbatonError(f"{flag} is {excerpt(text)}. Give a number such as 512, or a range: 128-896.")

    def __str__(self) -> str:
        return f"{self.least}-{self.most}" if self.least < self.most else str(self.least)


PROMPT_LENGTHS, OUTPUT_LENGTHS = Lengths(128, 896), Lengths(32, 160)


@dataclass(frozen=True)
class RandomTraffic:
    """Poisson arrivals, with prompts that share no prefix."""

    prompt: Lengths = PROMPT_LENGTHS
    output: Lengths = OUTPUT_LENGTHS

    def requests(self, count: int, rate: float) -> list[Request]:
        rng = random.Random(count)  # every server and rate gets the same lengths and gaps
        gaps = [rng.expovariate(1) for _ in range(count)]
        scale, times = count / rate / sum(gaps), accumulate(gaps[:-1], initial=0.0)
        return [Request(at * scale, rng.randint(*self.prompt), rng.randint(*self.output)) for at in times]


@dataclass(frozen=True)
class TraceTraffic:
    """A trace from its start, faster or slower. One that is too short is repeated, with other prompts."""

    trace: Sequence[Request]

    @property
    def rate(self) -> float | None:
        """The trace's own, unless all its requests come at once."""
        return (len(self.trace) - 1) / self.trace[-1].at if self.trace[-1].at else None

    def requests(self, count: int, rate: float) -> list[Request]:
        gap, requests = 1 / (self.rate or 1), []
        for index in range(count):
            lap, each = index // len(self.trace), self.trace[index % len(self.trace)]
            ids = tuple((lap, id) for id in each.hash_ids)
            requests.append(replace(each, at=each.at + lap * len(self.trace) * gap, hash_ids=ids))
        scale = count / rate / (requests[-1].at + gap)
        return [replace(each, at=each.at * scale) for each in requests]


def with_prompts(requests: Iterable[Request], block_tokens: int = BLOCK_TOKENS) -> Iterator[Arrival]:
    """The tokens differ on each call, so that a replay starts uncached."""
    salt = random.getrandbits(64)
    for each in requests:
        prompt = []
        for id in each.hash_ids[: -(-each.prompt_tokens // block_tokens)]:
            prompt += random_prompt(block_tokens, random.Random(f"{salt} {id}"))
        prompt += random_prompt(max(each.prompt_tokens - len(prompt), 0))
        yield Arrival(each.at, prompt[: each.prompt_tokens], each.output_tokens)
