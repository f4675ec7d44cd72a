"""Which group gets a request: the one that is predicted to delay it least. These are pure functions.

Groups measure their own speed. The costs below are multiples of the time to compute one prompt token.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

TRANSFER_COST = 0.05  # of moving one token's KV
HAND_OFF_COST = 16  # of a hand-off's round trips
PULL_SECONDS = 0.004  # the round trips of a prefix's pull
SHORT_PROMPT = 64  # tokens, which fit in a step or two beside running sequences
NO_ROOM_COST = 10_000  # of waiting until a sequence ends and frees its blocks
LIKELY_OUTPUT = 256  # tokens. max_tokens is often far more than an answer uses.
REMEASURE_AFTER = 64  # times that a prefill group is considered without getting a prompt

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
    core_table_id: str = ""  # equal for groups that lend each other cores
    pull_speed: float = 0  # tokens a second; 0 if it is not known
    passed_over: int = 0  # times that it was considered for a prefill since its last request
    source: G | None = None  # the group from whose cache it would first pull a prefix
    pulled: int = 0  # of the uncached tokens, those that it would pull

    @property
    def to_compute(self) -> int:
        return self.uncached - self.pulled

    @property
    def prompt_cost(self) -> float:
        """Of getting the KV of its uncached tokens without a hand-off."""
        if not self.pulled:
            return self.uncached
        each = self.speed / self.pull_speed if self.pull_speed else TRANSFER_COST
        return self.to_compute + self.pulled * each + PULL_SECONDS * self.speed

    @property
    def predicted_ttft(self) -> float:
        """Seconds to the first token, if this group computes the prompt."""
        return (self.queued + self.prompt_cost) / self.speed


def with_prefix(candidate: Candidate[G], source: G, pulled: int) -> Candidate[G]:
    """The candidate as it would pull so many tokens from `source`, if that is sooner than computing them."""
    pulling = candidate._replace(source=source, pulled=pulled)
    return pulling if pulled > 0 and pulling.prompt_cost < candidate.prompt_cost else candidate


def pick_prefill(candidates: Sequence[Candidate[G]], ttft_target: float) -> Candidate[G]:
    """The group with the soonest first token, or an idle one whose speed should be measured again.

    A group measures its speed only on the prompts that it gets, so one slow measurement could otherwise keep
    all later prompts from it. It gets only a prompt that will be well within the target even at that speed.
    """

    def order(c: Candidate[G]) -> tuple[float, bool, int]:
        return c.predicted_ttft, not c.has_room, c.placed

    def should_remeasure(c: Candidate[G]) -> bool:
        is_due = not c.placed or c.passed_over >= REMEASURE_AFTER
        is_free = c.has_room and not c.queued
        return is_due and is_free and c.uncached <= best.uncached and c.predicted_ttft <= ttft_target / 2

    best = min(candidates, key=order)
    return min(filter(should_remeasure, candidates), key=order, default=best)


def pick_decode(candidates: Sequence[Candidate[G]], tokens_left: int, can_hand_off: bool) -> Candidate[G]:
    def cost(c: Candidate[G]) -> float:
        prompt = c.uncached * TRANSFER_COST if can_hand_off else c.prompt_cost
        sharing = c.sequences * min(tokens_left, LIKELY_OUTPUT)  # each adds a token to each of our steps
        return prompt + c.queued + sharing + (0 if c.has_room else NO_ROOM_COST)

    return min(candidates, key=lambda c: (cost(c), c.placed))


def worth_a_hand_off(decode: Candidate[G], prefill: Candidate[G], ttft_target: float) -> bool:
    """False if the decode group should compute the prompt itself.

    It should if little is left to compute. It also should if the prefill group has a queue and the decode
    group would be sooner. That slows the decode group's other sequences, so if it has any, it takes the
    prompt only when the prefill group would need over half the TTFT target. If the two share cores, the
    prompt must also be short, because the prefill group already gets all the time that those can spare.
    """
    is_little = decode.to_compute <= HAND_OFF_COST + decode.to_compute * TRANSFER_COST
    if is_little and not (decode.pulled and decode.predicted_ttft > prefill.predicted_ttft):
        return False
    share_cores = decode.core_table_id and decode.core_table_id == prefill.core_table_id
    gains = decode.to_compute <= SHORT_PROMPT or not share_cores
    may_help = not decode.sequences or (gains and prefill.predicted_ttft > ttft_target / 2)
    return not (prefill.queued and may_help and decode.predicted_ttft < prefill.predicted_ttft)
