"""Which group gets a request: the one predicted to delay it least.

Costs are in one unit, the time that it takes to compute one token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

TRANSFER_COST = 0.05  # of moving one token's KV
HAND_OFF_COST = 16  # of a hand-off's round trips
LIKELY_ANSWER = 256  # tokens; max_tokens is often far more than is used
BLOCKED_COST = 10_000  # of waiting for a stream to end and free its blocks

G = TypeVar("G")


@dataclass(frozen=True)
class Candidate(Generic[G]):
    group: G
    uncached: int  # prompt tokens that it lacks
    queued: int  # tokens that it has yet to compute for others
    streams: int  # running and waiting
    has_room: bool
    placed: int  # requests so far: breaks ties, so that idle groups take turns


def pick_prefill(candidates: Sequence[Candidate[G]]) -> Candidate[G]:
    return min(candidates, key=lambda c: (c.uncached + c.queued, not c.has_room, c.placed))


def pick_decode(candidates: Sequence[Candidate[G]], max_tokens: int, remote_prefill: bool) -> Candidate[G]:
    def cost(c: Candidate[G]) -> float:
        prompt = c.uncached * (TRANSFER_COST if remote_prefill else 1)
        sharing = c.streams * min(max_tokens, LIKELY_ANSWER)  # each adds a token to every one of our steps
        return prompt + c.queued + sharing + (0 if c.has_room else BLOCKED_COST)

    return min(candidates, key=lambda c: (cost(c), c.placed))


def worth_a_hand_off(uncached: int) -> bool:
    return uncached > HAND_OFF_COST + uncached * TRANSFER_COST
