"""Measures how often draft tokens are right. Tokens of different kinds are counted apart."""

from collections.abc import Hashable

PRIOR_RATE = 0.6  # assumed before any token of a kind has been seen
PRIOR_WEIGHT = 3  # in tokens
DECAY = 0.97  # each new token multiplies the weight of the earlier ones of its kind by this


class Acceptance:
    def __init__(self, group: "Acceptance | None" = None) -> None:
        """A sequence's rates start from those of its `group`, which also counts its tokens."""
        self._group = group
        self._counts: dict[Hashable, tuple[float, float]] = {}  # right, and in all

    def rate(self, kind: Hashable) -> float:
        prior = self._group.rate(kind) if self._group else PRIOR_RATE
        right, total = self._counts.get(kind, (0, 0))
        return (right + PRIOR_WEIGHT * prior) / (total + PRIOR_WEIGHT)

    def observe(self, kind: Hashable, is_right: bool) -> None:
        right, total = self._counts.get(kind, (0, 0))
        self._counts[kind] = DECAY * right + is_right, DECAY * total + 1
        if self._group:
            self._group.observe(kind, is_right)

    def fade(self, kind: Hashable, weight: float) -> None:
        """Moves a rate back towards the prior, so that a source which did badly is tried again."""
        if counts := self._counts.get(kind):
            self._counts[kind] = weight * counts[0], weight * counts[1]
