"""Turns a choice's tokens into text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MOST_HELD = 64  # tokens without a whole character. Each push decodes them all.


class Detokenizer:
    """A token's text depends on those before it, so each is decoded behind the last ones that were sent.

    The tokenizers library's DecodeStream does much the same, but it cannot be flushed, and it raises
    on byte tokens that do not form a character, which any model may sample.
    """

    def __init__(self, decode: Decode, context: Sequence[int] = ()) -> None:
        self._decode = decode
        self._sent = list(context[-_CONTEXT_TOKENS:])
        self._sent_text = decode(self._sent)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        waits = (not text or text.endswith(_INCOMPLETE)) and len(self._held) < _MOST_HELD
        return "" if waits else self._send(text)

    def flush(self) -> str:
        return self._send(self._held_text()) if self._held else ""

    def _held_text(self) -> str:
        text = self._decode(self._sent + self._held)
        return text[len(self._sent_text) :] if text.startswith(self._sent_text) else self._decode(self._held)

    def _send(self, text: str) -> str:
        self._sent, self._held = self._held if text else self._sent, []
        self._sent_text = self._decode(self._sent)
        return text


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns what can no longer be part of a stop string; or, on finding one, all before it."""
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        if may_stop:
            starts = [(text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops]
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                self.found, self._held = True, ""
                return text[: min(matches)[1]]  # the one that ends first, however the text was cut up
        safe = min(possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def possible_start(text: str, word: str) -> int:
    """The first place from which the rest of the text could grow into the word."""
    start = text.find(word[0], max(len(text) - len(word) + 1, 0))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return len(text) if start < 0 else start
