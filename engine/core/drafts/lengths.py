"""Chooses the drafts' lengths that give a step the most tokens a second."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

MIN_CHANCE = 0.1  # a draft token that is less likely to be kept is not considered
MIN_GAIN = 1.08  # drafts must be this much faster, since a step with them cannot overlap the next
MAX_SLOWDOWN = 1.1  # for a sequence that is over its target, because of the other sequences' drafts


class Offer(NamedTuple):
    """The longest draft that one sequence could have."""

    chances: list[float]  # that each token is right, if all before it are
    num_ready: int  # each further token needs a pass of the draft model


@dataclass(frozen=True)
class DraftCosts:
    """Seconds."""

    step: Callable[[int], float]  # with so many draft tokens
    draft_pass: float
    spent: float  # on the passes so far
    per_token_target: float


def choose_lengths(offers: list[Offer], costs: DraftCosts, max_tokens: int) -> list[int]:
    """Adds tokens in the order of their chance to be kept, and stops where that is fastest."""
    ranked = sorted(
        (-chance, index)
        for index, offer in enumerate(offers)
        for chance in accumulate(offer.chances, mul)
        if chance >= MIN_CHANCE
    )
    best = [0] * len(offers)
    if not ranked:
        return best
    plain = costs.spent + costs.step(0)
    best_speed, slowest = MIN_GAIN * len(offers) / plain, max(costs.per_token_target, MAX_SLOWDOWN * plain)
    lengths, expected, passes, seconds = [*best], [1.0] * len(offers), 0, plain
    for num_tokens, (minus_chance, index) in enumerate(ranked[: max(max_tokens, 0)], 1):
        lengths[index] += 1
        expected[index] -= minus_chance
        passes = max(passes, lengths[index] - offers[index].num_ready)
        if sum(expected) / seconds <= best_speed:  # even if the step took no longer than a shorter one
            continue
        seconds = costs.spent + passes * costs.draft_pass + costs.step(num_tokens)
        if (speed := sum(expected) / seconds) > best_speed and seconds / min(expected) <= slowest:
            best, best_speed = [*lengths], speed
    return best
