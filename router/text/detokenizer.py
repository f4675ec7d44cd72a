"""Turns a choice's tokens into text that is safe to send: whole characters, and no part of a stop string."""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MAX_PENDING = 64  # tokens held back for want of a whole character; each push decodes them all again
_SURROGATES = range(0xD800, 0xE000)  # no decoded text has these


class Detokenizer:
    """A token's text depends on those before it, so the last emitted tokens are decoded as its prefix.

    The tokenizers library's DecodeStream does much the same, but it cannot be flushed, and it raises
    on byte tokens that do not form a character, which any model may sample.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._prefix = list(context[-_CONTEXT_TOKENS:])
        self._prefix_text = decode(self._prefix)
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        waits = (not text or text.endswith(_INCOMPLETE)) and len(self._pending) < _MAX_PENDING
        return "" if waits else self._emit(text)

    def flush(self) -> str:
        return self._emit(self._pending_text()) if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._prefix + self._pending)
        if text.startswith(self._prefix_text):
            return text[len(self._prefix_text) :]
        return self._decode(self._pending)

    def _emit(self, text: str) -> str:
        self._prefix, self._pending = self._pending if text else self._prefix, []
        self._prefix_text = self._decode(self._prefix)
        return text


class StopStrings:
    """A request's stop strings, in the form that is matched. Its choices share them."""

    def __init__(self, stops: Sequence[str], special_token: re.Pattern[str], ids: Mapping[str, int]) -> None:
        """The output may lack the text of a special token that a stop string spells out.

        Each such token takes part as one character, its entry in `stand_ins`, which is never returned.
        So "<|end|>" stops at that token, and "end" does not.
        """
        self.stand_ins: dict[int, str] = {}

        def stand_in(token: re.Match[str]) -> str:
            if (id := ids[token[0]]) not in self.stand_ins and len(self.stand_ins) < len(_SURROGATES):
                self.stand_ins[id] = chr(_SURROGATES[len(self.stand_ins)])
            return self.stand_ins.get(id, token[0])

        self.as_written = {form: stop for stop in stops for form in (stop, special_token.sub(stand_in, stop))}
        self.forms = tuple(sorted(self.as_written))
        self.without_stand_ins = dict.fromkeys(map(ord, self.stand_ins.values()))


class StopChecker:
    def __init__(self, stops: StopStrings) -> None:
        self._stops, self._as_written = stops.forms, stops.as_written
        self._without_stand_ins = stops.without_stand_ins
        self._pending = ""  # the longest end of the text that a stop string starts with
        self.found = ""  # the stop string that has matched

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that can no longer be part of a stop string. On a match, the text before it.

        Over a whole answer, each character is tried once as a match's end and once as its start.
        """
        if not self._stops:
            return text
        seen, text = len(self._pending), self._pending + text
        for end in range(seen + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):  # the match that ends first, so chunking does not matter
                match = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self.found, self._pending = self._as_written[match], ""
                return text[: end - len(match)].translate(self._without_stand_ins)
        safe = next((start for start in range(len(text)) if self._may_become_stop(text[start:])), len(text))
        self._pending = text[safe:]
        return text[:safe].translate(self._without_stand_ins)

    def _may_become_stop(self, text: str) -> bool:
        following = bisect_right(self._stops, text)  # if any longer stop starts with the text, this one does
        return following < len(self._stops) and self._stops[following].startswith(text)

    def flush(self) -> str:
        text, self._pending = self._pending, ""
        return text.translate(self._without_stand_ins)


def partial_match_start(text: str, word: str) -> int:
    """The start of the longest suffix of `text` that is a proper prefix of `word`, else len(text)."""
    start = text.find(word[0], max(len(text) - len(word) + 1, 0))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return len(text) if start < 0 else start
