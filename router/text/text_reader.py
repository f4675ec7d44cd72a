"""Reads text that is still arriving.

Each method is a generator that yields whenever it needs more text. So a parser that calls them with
`yield from` reads as if it had all the text at once, and its result does not depend on the chunks.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from kvbaton.router.text.detokenizer import partial_match_start

T = TypeVar("T")
Parse: TypeAlias = Generator[None, None, T]
Emit = Callable[[str], None]

WHITESPACE = " \t\r\n"
SPACES = re.compile(f"[{WHITESPACE}]*")


class TextReader:
    def __init__(self) -> None:
        self._text, self._ended = "", False
        self.position = 0  # a parser may set it back, but not to before the last `forget`
        self.ran_out = False  # the text has ended where a method needed more

    def push(self, text: str, last: bool) -> None:
        self._text, self._ended = self._text + text, last

    def forget(self) -> None:
        """Drops the text that has been read."""
        self._text, self.position = self._text[self.position :], 0

    def span(self, characters: re.Pattern[str] = SPACES) -> Parse[str]:
        """Reads a run of characters. The pattern has the form [...]*."""
        start = self.position
        while True:
            self.position = next(characters.finditer(self._text, self.position)).end()
            if self.position < len(self._text) or self._gives_up():
                return self._text[start : self.position]
            yield

    def sees(self, word: str) -> Parse[bool]:
        """Whether the word comes next. It reads nothing."""
        while (ahead := self._text[self.position : self.position + len(word)]) != word:
            if self._ended:  # the end may have cut a character
                ahead = ahead.removesuffix("\N{REPLACEMENT CHARACTER}")
            if not word.startswith(ahead) or self._gives_up():
                return False
            yield
        return True

    def sees_any(self, *words: str) -> Parse[bool]:
        """Whether one of the words comes after any whitespace. It reads nothing."""
        start = self.position
        found = yield from self.accept_any(*words)
        self.position = start
        return bool(found)

    def peek(self, count: int) -> Parse[str]:
        """The next characters, or fewer at the end. It reads nothing."""
        while len(self._text) < self.position + count and not self._gives_up():
            yield
        return self._text[self.position : self.position + count]

    def accept_any(self, *words: str) -> Parse[str]:
        """Reads and returns the first of the words that comes after any whitespace. Empty if none does."""
        for word in words:
            if (yield from self.accept(word)):
                return word
        return ""

    def accept(self, *words: str) -> Parse[bool]:
        """Reads the words, each after any whitespace. If one is missing, it reads nothing."""
        start = self.position
        for word in words:
            yield from self.span()
            if not (yield from self.sees(word)):
                self.position = start
                return False
            self.position += len(word)
        return True

    def until(
        self, marker: str, emit: Emit, padding: str | None = None, or_before: Sequence[str] = ()
    ) -> Parse[str | None]:
        """Emits the text before the marker, and reads the marker. Returns that, or None if it never comes.

        The text is emitted without `padding` at its end, or by default without its trailing whitespace.
        `or_before` are further markers that end the text. They are returned too, but left unread.
        """

        def trimmed(text: str) -> str:
            return text.rstrip(WHITESPACE) if padding is None else text.removesuffix(padding)

        def first_in(text: str) -> int:
            return min((index for index in map(text.find, markers) if index >= 0), default=-1)

        markers, strip = (marker, *or_before), padding is None
        while (index := first_in(rest := self._text[self.position :])) < 0 and not self._gives_up():
            emit(self._take(len(trimmed(rest[: min(partial_match_start(rest, m) for m in markers)]))))
            seen = len(self._text)
            yield
            while strip and not (self._text[seen:].strip(WHITESPACE) or self._ended):  # it would only be held
                seen = len(self._text)
                yield
        emit(self._take(len(rest)) if index < 0 else trimmed(self._take(index)))
        found = next((each for each in markers if self._text.startswith(each, self.position)), None)
        if found == marker:
            self._take(len(marker))
        return found

    def json(self, emit: Emit, depth: int = 0) -> Parse[bool]:
        """Emits a JSON object, array or string, or the rest of one at that depth. False if it is cut off."""
        in_string = escaped = False
        while True:
            for length, character in enumerate(self._text[self.position :], 1):
                if in_string:
                    in_string, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    in_string, depth = character == '"', depth + (character in "{[") - (character in "}]")
                if not (depth or in_string):
                    emit(self._take(length))
                    return True
            emit(self._take(len(self._text)))
            if self._gives_up():
                return False
            yield

    def rest(self, emit: Emit) -> Parse[None]:
        while True:
            emit(self._take(len(self._text)))
            yield

    def skip_rest(self) -> None:
        self.position = len(self._text)

    def _gives_up(self) -> bool:
        """Call it only when more text is needed."""
        self.ran_out = self._ended
        return self._ended

    def _take(self, count: int) -> str:
        taken = self._text[self.position : self.position + count]
        self.position += len(taken)
        return taken
