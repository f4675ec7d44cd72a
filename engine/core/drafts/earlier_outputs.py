"""Drafts from what the same owner has generated in this group: in earlier requests, and in running ones.

It is a hash table of fixed size, from an owner and an n-gram to the token that last followed them. A new
entry replaces any other in its slot. No owner finds another's entries, since the speed of an answer would
then reveal their text.
"""

from collections.abc import Hashable, Iterator

import numpy as np

CONTEXT_LENGTHS = (2, 4, 8)  # tokens. Each generated token has an entry for each.
SLOTS = 1 << 20  # of 12 bytes


class EarlierOutputs:
    def __init__(self) -> None:
        self._keys = np.zeros(SLOTS, np.int64).data
        self._tokens = np.zeros(SLOTS, np.int32).data

    def add(self, owner: Hashable, tokens: list[int], start: int) -> None:
        """Enters the tokens from position `start`."""
        for position in range(start, len(tokens)):
            for length in CONTEXT_LENGTHS:
                key = hash((owner, *tokens[max(position - length, 0) : position]))
                self._keys[key % SLOTS], self._tokens[key % SLOTS] = key, tokens[position]

    def following(self, owner: Hashable, tokens: list[int]) -> Iterator[tuple[int, int]]:
        """The tokens that are likely to come next, each with the length of the context that predicts it."""
        context = tokens[-CONTEXT_LENGTHS[-1] :]
        while True:
            for length in reversed(CONTEXT_LENGTHS):
                key = hash((owner, *context[-length:]))
                if self._keys[key % SLOTS] == key:
                    break
            else:
                return
            context.append(self._tokens[key % SLOTS])
            yield context[-1], length
