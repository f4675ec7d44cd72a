"""Proposes one sequence's draft tokens, and measures how many of its earlier ones were right."""

from bisect import bisect
from collections.abc import Hashable

from kvbaton.engine.core.drafts.acceptance import Acceptance
from kvbaton.engine.core.drafts.lengths import Offer
from kvbaton.engine.core.drafts.ngram import MATCH_LENGTHS, NgramLookup
from kvbaton.engine.core.sequence import Sequence

# An n-gram token's kind is the length of the match before it. A draft model's token has the kind ANY_MODEL
# until it is sampled, and then one for the range that its probability is in.
ANY_MODEL = "model"
PROBABILITY_RANGES = (0.15, 0.4, 0.7, 0.9)
NGRAM_PREFERENCE = 0.1  # n-grams cost nothing, so they are used even if they are this much less often right


class Proposer:
    def __init__(self, sequence: Sequence, group_acceptance: Acceptance) -> None:
        self.sequence, self.acceptance = sequence, Acceptance(group_acceptance)
        self.start = 0  # the position of the first of `tokens`
        self.tokens: list[int] = []
        self._kinds: list[Hashable] = []
        self._lookup = NgramLookup()
        self._max_length = 0
        self._from_model = False

    def renew(self, max_length: int, may_use_model: bool) -> None:
        """Call when the sequence has gained tokens. It takes n-grams, or waits for the draft model."""
        self._score()
        s, rate = self.sequence, self.acceptance.rate
        self.start, self.tokens, self._kinds = len(s.tokens), [], []
        self._max_length = min(max_length, s.request.sampling.max_tokens - s.num_output - 1)
        match = self._lookup.find(s.tokens, self._max_length)
        self._from_model = may_use_model and not (
            match and rate(_ngram_kind(match.length)) + NGRAM_PREFERENCE >= rate(ANY_MODEL)
        )
        if match and not self._from_model:
            self.tokens = match.following
            self._kinds = [_ngram_kind(match.length + i) for i in range(len(self.tokens))]

    def offer(self) -> Offer:
        chances = list(map(self.acceptance.rate, self._kinds))
        if self._from_model:
            chances += [self.acceptance.rate(ANY_MODEL)] * (self._max_length - len(chances))
        return Offer(chances, len(self.tokens))

    def add_from_model(self, token: int, probability: float) -> None:
        self.tokens.append(token)
        self._kinds.append((ANY_MODEL, bisect(PROBABILITY_RANGES, probability)))

    def stop_growing(self) -> None:
        self._max_length = len(self.tokens)

    def _score(self) -> None:
        """Compares its tokens with those that came. So the rates are known even while no step has drafts."""
        s, num_right = self.sequence, 0
        for guessed, kind, token in zip(self.tokens, self._kinds, s.tokens[self.start :], strict=False):
            self.acceptance.observe(kind, guessed == token)
            if self._from_model:
                self.acceptance.observe(ANY_MODEL, guessed == token)
            if guessed != token:
                break
            num_right += 1
        if self._from_model and self.tokens and s.num_draft_computed == self.start:
            # The draft model has computed the KV of each token that it proposed, except the last.
            s.num_draft_computed += min(num_right, len(self.tokens) - 1)


def _ngram_kind(match_length: int) -> Hashable:
    return bisect(MATCH_LENGTHS, match_length)
