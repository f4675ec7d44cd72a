"""Which group gets a request: the one predicted to delay it least.

Groups measure their own speed. The constants are in one unit, the time that it takes to compute a token.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

TRANSFER_COST = 0.05  # of moving one token's KV
HAND_OFF_COST = 16  # of a hand-off's round trips
LIKELY_ANSWER = 256  # tokens; max_tokens is often far more than is used
BLOCKED_COST = 10_000  # of waiting for a stream to end and free its blocks

G = TypeVar("G")


class Candidate(NamedTuple, Generic[G]):
    group: G
    uncached: int  # prompt tokens that it lacks
    queued: int  # tokens that it has yet to compute for others
    streams: int  # running and waiting
    has_room: bool
    placed: int  # requests so far: breaks ties, so that idle groups take turns
    speed: float  # prompt tokens a second, beside its streams

    @property
    def first_token(self) -> float:
        """Predicted seconds, if it computes the prompt."""
        return (self.queued + self.uncached) / self.speed


def pick_prefill(candidates: Sequence[Candidate[G]]) -> Candidate[G]:
    return min(candidates, key=lambda c: (c.first_token, not c.has_room, c.placed))


def pick_decode(candidates: Sequence[Candidate[G]], max_tokens: int, remote_prefill: bool) -> Candidate[G]:
    def cost(c: Candidate[G]) -> float:
        prompt = c.uncached * (TRANSFER_COST if remote_prefill else 1)
        sharing = c.streams * min(max_tokens, LIKELY_ANSWER)  # each adds a token to every one of our steps
        return prompt + c.queued + sharing + (0 if c.has_room else BLOCKED_COST)

    return min(candidates, key=lambda c: (cost(c), c.placed))


def worth_a_hand_off(decode: Candidate[G], prefill: Candidate[G], ttft_target: float) -> bool:
    """Not for a short prompt; nor when prefill is behind and the decode group would be sooner.

    Its streams then slow down, so one that has any helps only once the target comes into question.
    """
    if decode.uncached <= HAND_OFF_COST + decode.uncached * TRANSFER_COST:
        return False
    needed = not decode.streams or prefill.first_token > ttft_target / 2
    return not (prefill.queued and needed and decode.first_token < prefill.first_token)
