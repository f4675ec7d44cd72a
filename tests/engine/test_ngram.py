import random

import pytest

from kvbaton.engine.core.drafts import ngram
from kvbaton.engine.core.drafts.ngram import MATCH_LENGTHS, NgramLookup


def plain_search(tokens, count):
    for length in reversed(MATCH_LENGTHS):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return length, (tokens[end:] * count)[:count]
    return None


@pytest.mark.parametrize("seed", range(10))
def test_the_lookup_finds_the_latest_of_the_longest_matches(monkeypatch, seed):
    monkeypatch.setattr(ngram, "WINDOW", 100)
    rng, lookup, tokens = random.Random(seed), NgramLookup(), []
    for _ in range(100):
        start = rng.randrange(len(tokens) + 1)
        tokens += tokens[start : start + rng.choice([0, 0, 3, 20, 150])]
        tokens += rng.choices([0, 7, 0xD800, 250_000], k=rng.randint(not tokens, 2))
        assert lookup.find(tokens, 5) == plain_search(tokens[-100:], 5)
