"""Drafts from a sequence's own text: what followed its last tokens where they last appeared."""

from typing import NamedTuple

WINDOW = 16384  # how many of its last tokens are searched
MATCH_LENGTHS = (1, 2, 4, 8, 16)  # tokens. The longest that has appeared before is used.


class Match(NamedTuple):
    length: int
    following: list[int]


class NgramLookup:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, because searching a string is fast
        self._num_seen = 0

    def find(self, tokens: list[int], count: int) -> Match | None:
        """`tokens` must continue those of the last call. The match has `count` following tokens."""
        new = tokens[max(self._num_seen, len(tokens) - WINDOW) :]
        text = self._text = (self._text + "".join(map(chr, new)))[-WINDOW:]
        self._num_seen, length, end = len(tokens), 0, len(text) - 1
        for longer in MATCH_LENGTHS:
            if (start := text.rfind(text[-longer:], 0, end)) < 0:
                break
            length, end = longer, start + longer
        if not length:
            return None
        # If fewer than `count` have followed, the text is in a loop, which is taken to go on.
        return Match(length, list(map(ord, (text[end : end + count] * count)[:count])))
