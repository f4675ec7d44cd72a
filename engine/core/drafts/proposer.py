"""Proposes one sequence's draft tokens, and measures how many of its earlier ones were right."""

from bisect import bisect
from collections.abc import Hashable, Iterator
from itertools import chain, islice, repeat
from typing import NamedTuple

from kvbaton.engine.core.drafts.acceptance import Acceptance
from kvbaton.engine.core.drafts.earlier_outputs import EarlierOutputs
from kvbaton.engine.core.drafts.lengths import MIN_CHANCE, Offer
from kvbaton.engine.core.drafts.ngram import MATCH_LENGTHS, NgramLookup
from kvbaton.engine.core.sequence import Draft, Sequence

# An n-gram token's kind is its source and the length of the match before it. A draft model's token has the
# kind ANY_MODEL until it is sampled, and then one for the range that its probability is in.
OWN_TEXT, EARLIER_OUTPUT, FORCED, ANY_MODEL = "own text", "earlier output", "forced", "model"
PROBABILITY_RANGES = (0.15, 0.4, 0.7, 0.9)
NGRAM_PREFERENCE = 0.1  # n-grams cost nothing, so they are used even if they are this much less often right


class _Guess(NamedTuple):
    token: int
    kind: Hashable


class Proposer:
    def __init__(self, sequence: Sequence, group_acceptance: Acceptance, earlier: EarlierOutputs) -> None:
        self.sequence, self.acceptance = sequence, Acceptance(group_acceptance)
        self.start = 0  # the position of the first of `tokens`
        self._guesses: list[_Guess] = []
        self._lookup, self._earlier = NgramLookup(), earlier
        # With --share-cache-across-keys, the salt alone would not keep keys apart.
        self._owner = hash((sequence.request.tenant, sequence.cache_salt))
        self._num_remembered = len(sequence.request.prompt)
        self._max_length = 0
        self._can_grow = False
        self._sampled: list[int] = []  # by the draft model. A grammar may replace some of them.

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self._guesses]

    @property
    def draft(self) -> Draft:
        return Draft(tuple(self.tokens), max_length=self._max_length)

    def remember_output(self) -> None:
        self._earlier.add(self._owner, self.sequence.tokens, self._num_remembered)
        self._num_remembered = len(self.sequence.tokens)

    def renew(self, max_length: int, may_use_model: bool) -> None:
        """Call when the sequence has gained tokens. It takes n-grams, or waits for the draft model."""
        self._score()
        s, rate = self.sequence, self.acceptance.rate
        self.start, self._sampled = len(s.tokens), []
        self._max_length = min(max_length, s.request.sampling.max_tokens - s.num_output - 1)
        found = filter(None, map(self._while_likely, (self._from_own_text(), self._from_earlier_outputs())))
        ngrams = max(found, key=lambda guesses: rate(guesses[0].kind), default=[])
        self._can_grow = may_use_model and not (
            ngrams and rate(ngrams[0].kind) + NGRAM_PREFERENCE >= rate(ANY_MODEL)
        )
        self._guesses = [] if self._can_grow else ngrams

    def offer(self) -> Offer:
        chances = [self.acceptance.rate(guess.kind) for guess in self._guesses]
        if self._can_grow:
            chances += [self.acceptance.rate(ANY_MODEL)] * (self._max_length - len(chances))
        return Offer(chances, len(self._guesses))

    def add_from_model(self, token: int, probability: float) -> None:
        self._sampled.append(token)
        self._guesses.append(_Guess(token, (ANY_MODEL, bisect(PROBABILITY_RANGES, probability))))

    def stop_growing(self) -> None:
        self._can_grow = False

    def take_from_grammar(self, draft: Draft) -> None:
        """The grammar has kept the guesses that it allows, and added the tokens that it forces."""
        kinds = chain((guess.kind for guess in self._guesses), repeat(FORCED))
        self._guesses = [
            _Guess(token, FORCED if is_forced else kind)
            for token, is_forced, kind in zip(draft.tokens, draft.forced, kinds, strict=False)
        ]

    def _from_own_text(self) -> Iterator[_Guess]:
        if match := self._lookup.find(self.sequence.tokens, self._max_length):
            for length, token in enumerate(match.following, match.length):
                yield _Guess(token, (OWN_TEXT, bisect(MATCH_LENGTHS, length)))

    def _from_earlier_outputs(self) -> Iterator[_Guess]:
        for token, length in self._earlier.following(self._owner, self.sequence.tokens):
            yield _Guess(token, (EARLIER_OUTPUT, length))

    def _while_likely(self, guesses: Iterator[_Guess]) -> list[_Guess]:
        """The first unlikely one is kept, so that its kind's rate is still measured."""
        likely, chance = [], 1.0
        for guess in islice(guesses, self._max_length):
            likely.append(guess)
            if (chance := chance * self.acceptance.rate(guess.kind)) < MIN_CHANCE:
                break
        return likely

    def _score(self) -> None:
        """Compares its tokens with those that came. So the rates are known even while no step has drafts."""
        s = self.sequence
        self._observe(self._guesses)
        # A token that the grammar has refused counts too, since its pass took time.
        num_right = self._observe([_Guess(token, ANY_MODEL) for token in self._sampled])
        if self._sampled and s.num_draft_computed == self.start:
            # The draft model has computed the KV of each token that it sampled, except the last.
            s.num_draft_computed += min(num_right, len(self._sampled) - 1)

    def _observe(self, guesses: list[_Guess]) -> int:
        """Counts them up to the first wrong one. Returns how many were right."""
        num_right = 0
        for (guessed, kind), token in zip(guesses, self.sequence.tokens[self.start :], strict=False):
            self.acceptance.observe(kind, guessed == token)
            if guessed != token:
                break
            num_right += 1
        return num_right
