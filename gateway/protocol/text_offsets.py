"""Finds the character of a choice's text at which each token begins, for `text_offset`."""

import re

from kvbaton.client.messages import Token

_SPACES = re.compile(rb"\s{0,256}")
_MAX_SEARCH = 256  # bytes


class OutputOffsets:
    def __init__(self, keep_special: bool) -> None:
        self.position, self._keep_special = 0, keep_special

    def of_next(self, token: Token) -> int:
        start = self.position
        self.position += _num_characters(token.bytes) if self._keep_special or not token.special else 0
        return start


class PromptOffsets:
    """Looks for each token in the prompt as it was written.

    Their lengths would not add up: a tokenizer may add a BOS or a space, take in the whitespace beside a
    special token, or normalize characters. A token that is not in the text has no length.
    """

    def __init__(self, text: str) -> None:
        self._text, self._is_first = text.encode(), True
        self._position = self._characters = 0  # the end of the last token found, in bytes and in characters
        self._unmatched = 0  # bytes of the tokens since then

    def of_next(self, token: Token) -> int:
        start, end = self._find(token.bytes)
        offset = self._characters + _num_characters(self._text[self._position : start])
        self._characters = offset + _num_characters(self._text[start:end])
        self._unmatched = 0 if end > start or token.special else self._unmatched + len(token.bytes)
        self._position, self._is_first = end, False
        return offset

    def _find(self, word: bytes) -> tuple[int, int]:
        text, position = self._text, self._position
        for form in (word, word.removeprefix(b" ")):
            if text.startswith(form, position) and (form or not self._unmatched):
                return position, position + len(form)
        if not self._is_first:  # which may be an added BOS
            spaces = next(_SPACES.finditer(text, position)).end()
            # As it was written, a character may be three times as long as in its normalized form.
            last_start = spaces + min(3 * self._unmatched, _MAX_SEARCH)
            for form in (word, word.removeprefix(b" ") or word):
                if (start := text.find(form, position, last_start + len(form))) >= 0:
                    return start, start + len(form)
        return position, position


def _num_characters(data: bytes) -> int:
    """The number of UTF-8 characters that begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
