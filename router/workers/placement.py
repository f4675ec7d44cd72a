"""Which group gets a request: the one that is predicted to delay it least. These are pure functions.

Groups measure how fast they compute and how fast they pull KV. One that has not pulled lately is taken to
pull in no time, so its next pull measures that again.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

HAND_OFF_MARGIN = 0.4  # of the TTFT target. A decode group takes a prompt only if it is this much sooner.
SHORT_PROMPT = 16  # tokens, which take less time than a hand-off's round trips
PULL_SECONDS = 0.004  # the round trips of a prefix's pull
NO_ROOM_COST = 10_000  # tokens, for waiting until a sequence ends and frees its blocks
LIKELY_OUTPUT = 256  # tokens. max_tokens is often far more than an answer uses.

G = TypeVar("G")


class Candidate(NamedTuple, Generic[G]):
    """A group, as it looks to one request."""

    group: G
    uncached: int  # prompt tokens that its prefix cache lacks
    queued: int  # tokens that it has yet to compute for other requests, before it has done this one
    sequences: int  # running and waiting
    has_room: bool  # in its KV pool
    placed: int  # requests so far. It breaks ties, so that idle groups take turns.
    speed: float  # prompt tokens a second
    pull_speed: float = 0  # tokens a second; 0 if it is not known
    source: G | None = None  # the group from whose cache it would first pull a prefix
    pulled: int = 0  # of the uncached tokens, those that it would pull
    kv_only: int = 0  # of the uncached tokens, those for which it has KV but no recurrent state
    state_tokens: int = 0  # pulling a recurrent state takes as long as pulling so many tokens' KV
    pending: int = 0  # of the uncached tokens, those that it will have got for an earlier request

    @property
    def to_compute(self) -> int:
        return self.uncached - max(self.pulled, self.pending)

    @property
    def to_receive(self) -> int:
        """The tokens whose KV a hand-off would move."""
        return self.uncached - self.kv_only

    def pull_seconds(self, tokens: int) -> float:
        return (tokens + self.state_tokens) / self.pull_speed if self.pull_speed else 0

    @property
    def prompt_seconds(self) -> float:
        """To get the KV of its uncached tokens without a hand-off."""
        pull = PULL_SECONDS + self.pull_seconds(max(self.pulled - self.kv_only, 0)) if self.pulled else 0
        return pull + self.to_compute / self.speed

    @property
    def predicted_ttft(self) -> float:
        """Seconds to the first token, if this group computes the prompt."""
        return self.queued / self.speed + self.prompt_seconds


def with_prefix(candidate: Candidate[G], source: G, pulled: int) -> Candidate[G]:
    """The candidate as it would pull so many tokens from `source`, if that is sooner than computing them."""
    pulling = candidate._replace(source=source, pulled=pulled)
    # Whichever of the requests with a pending prefix reaches the group first must be able to pull it.
    is_sooner = pulling._replace(pending=0).prompt_seconds < candidate._replace(pending=0).prompt_seconds
    return pulling if pulled > 0 and is_sooner else candidate


def pick_prefill(candidates: Sequence[Candidate[G]]) -> Candidate[G]:
    return min(candidates, key=lambda c: (c.predicted_ttft, not c.has_room, c.to_receive, c.placed))


def pick_decode(candidates: Sequence[Candidate[G]], tokens_left: int, can_hand_off: bool) -> Candidate[G]:
    # One ratio for all, so that noise in their measurements does not keep idle groups from taking turns.
    pull_cost = min(1, *(c.speed / c.pull_speed if c.pull_speed else 0 for c in candidates))

    def cost(c: Candidate[G]) -> float:
        """In tokens that the group could compute in that time."""
        prompt = pull_cost * c.to_receive if can_hand_off else c.speed * c.prompt_seconds
        sharing = c.sequences * min(tokens_left, LIKELY_OUTPUT)  # each adds a token to each of our steps
        return prompt + c.queued + sharing + (0 if c.has_room else NO_ROOM_COST)

    return min(candidates, key=lambda c: (round(cost(c)), c.to_receive, c.placed))


def worth_a_hand_off(decode: Candidate[G], prefill: Candidate[G], ttft_target: float) -> bool:
    """A prompt goes where it is ready soonest, with a margin that keeps it away from the decode group's
    streams while the prefill pool keeps up. An idle prefill group keeps up, whatever speed it last measured.
    To compute a pending prefix a second time would delay other requests as long, so it counts twice.
    """
    computed = prefill.predicted_ttft if prefill.queued else 0
    handed_off = max(computed, decode.pull_seconds(decode.to_receive))  # KV is pulled while more is computed
    again = max(decode.to_compute - prefill.to_compute, 0) if prefill.pending else 0
    at_decode = decode.predicted_ttft + again / decode.speed
    return decode.to_compute > SHORT_PROMPT and handed_off <= at_decode + HAND_OFF_MARGIN * ttft_target
