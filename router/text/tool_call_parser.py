"""Splits a choice's text, as it streams, into thinking, content and tool calls.

The parser is a generator that yields whenever it needs more text, so it reads as if it had all of it.
However the text is cut up, the parts add up to the same.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from hashlib import blake2b

from kvbaton.protos.v1.router_pb2 import AnswerFormat, Event
from kvbaton.router.text.detokenizer import possible_start
from kvbaton.router.text.tools import DIALECTS

THINK, END_THINK = "<think>", "</think>"
_SPACE = " \t\r\n"
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')

_Parse = Generator[None, None, bool]
_Emit = Callable[[str], None]


class ToolCallParser:
    def __init__(self, format: AnswerFormat, key: str) -> None:
        """`key` makes the calls' ids, which are the same after a Resume."""
        self.calls = 0  # begun
        self.complete = False  # the one call that it may make has ended
        self._format, self._key = format, key
        self._rest, self._ended, self._event = "", False, Event()
        self._parser = self._parse()

    def push(self, text: str, last: bool, into: Event) -> None:
        self._rest += text
        self._ended, self._event = last, into
        next(self._parser, None)

    def _parse(self) -> Generator[None]:
        f = self._format
        if f.thinking_begun or (f.thinking and (yield from self._accept(THINK))):
            yield from self._skip(_SPACE)
            yield from self._until(END_THINK, self._think)
            yield from self._skip(_SPACE)
        if dialect := DIALECTS.get(f.dialect):
            opening = dialect.opening[0] if dialect.opening else ""
            # Text may come before and between the calls, unless nothing but their place marks them.
            while (yield from self._until(opening, self._say)) and (yield from self._calls(opening)):
                if self.complete:
                    return
                if not opening:
                    break
        while True:
            self._say(self._take(len(self._rest)))
            yield

    def _calls(self, opening: str) -> _Parse:
        """False if what follows is no call, and so is text."""
        found = False
        while not self.complete:
            skipped = yield from self._skip(_SPACE + (",;" if found else "[" if opening else ""))
            if not (self._rest.startswith("{") and (yield from self._call())):
                self._rest = self._rest if found else opening + skipped + self._rest
                break
            found, self.complete = True, self._format.one_call
        if found and (closing := DIALECTS[self._format.dialect].closing):
            yield from self._accept(closing[-1])
            yield from self._skip(_SPACE)
        return found

    def _call(self) -> _Parse:
        """Streams the arguments if the name comes first. Takes no text unless it is a call."""
        at = depth = sent = 0  # `sent` is 0 until the arguments begin, and -1 after them
        quoted = escaped = False
        while depth or not at:
            if at == len(self._rest):
                if sent > 0:
                    sent = self._argue(sent, at)
                if self._ended:
                    break
                yield
                continue
            character, at = self._rest[at], at + 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character in "{[":
                depth += 1
                if (
                    depth == 2
                    and not sent
                    and (head := _HEAD.fullmatch(self._rest, 0, at))
                    and self._begin(head[1])
                ):
                    sent = at - 1
            elif character in "}]":
                depth -= 1
                if depth == 1 and sent > 0:
                    self._argue(sent, at)
                    sent = -1
            else:
                quoted = character == '"'
        if sent or self._whole_call(self._rest[:at]):
            self._take(at)
            return True
        return False

    def _whole_call(self, text: str) -> bool:
        with suppress(ValueError, RecursionError):
            call = json.loads(text)
            if self._begin(call.get("name")):
                arguments = call.get("arguments", call.get("parameters", {}))
                self._event.tool_calls[-1].arguments = (
                    arguments if isinstance(arguments, str) else json.dumps(arguments)
                )
                return True
        return False

    def _begin(self, name: object) -> bool:
        if name not in self._format.tools[:]:
            return False
        digest = blake2b(f"{self._key} {self.calls}".encode(), digest_size=12).hexdigest()
        id = digest[:9] if self._format.dialect == "mistral" else f"call_{digest}"  # its templates insist
        self._event.tool_calls.add(index=self.calls, id=id, name=str(name))
        self.calls += 1
        return True

    def _argue(self, start: int, stop: int) -> int:
        calls = self._event.tool_calls
        if start < stop:
            (calls[-1] if calls else calls.add(index=self.calls - 1)).arguments += self._rest[start:stop]
        return stop

    def _until(self, marker: str, emit: _Emit) -> _Parse:
        """Emits the text before the marker, without the space at its end. False if the marker never comes."""
        while (at := self._rest.find(marker)) < 0 and not self._ended:
            emit(self._take(len(self._rest[: possible_start(self._rest, marker)].rstrip(_SPACE))))
            yield
        emit(self._take(len(self._rest)) if at < 0 else self._take(at).rstrip(_SPACE))
        self._take(len(marker))
        return at >= 0

    def _accept(self, word: str) -> _Parse:
        while word.startswith(rest := self._rest.lstrip(_SPACE)) and rest != word and not self._ended:
            yield
        if rest.startswith(word):
            self._rest = rest[len(word) :]
        return rest.startswith(word)

    def _skip(self, characters: str) -> Generator[None, None, str]:
        while not (rest := self._rest.lstrip(characters)) and not self._ended:
            yield
        return self._take(len(self._rest) - len(rest))

    def _take(self, count: int) -> str:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def _say(self, text: str) -> None:
        self._event.text += text

    def _think(self, text: str) -> None:
        self._event.reasoning += text
