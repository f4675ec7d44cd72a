"""Splits a choice's text, as it streams, into reasoning, content and tool calls.

The parser is a generator that yields whenever it needs more text, so its code reads as if it had all the
text at once. The result does not depend on how the text is divided into chunks.
"""

import json
import re
from collections.abc import Callable, Generator
from contextlib import suppress
from hashlib import blake2b

from kvbaton.protos.v1.router_pb2 import AnswerFormat, Event
from kvbaton.router.text.detokenizer import partial_match_start
from kvbaton.router.text.tools import TOOL_CALL_FORMATS

THINK_START, THINK_END = "<think>", "</think>"
_WHITESPACE = " \t\r\n"
_CALL_PREFIX = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')

_Parse = Generator[None, None, bool]
_Emit = Callable[[str], None]


class ToolCallParser:
    def __init__(self, format: AnswerFormat, call_id_seed: str) -> None:
        """Tool call ids are derived from `call_id_seed`, so they are the same after a Resume."""
        self.num_calls = 0  # including one that is still being parsed
        self.complete = False  # only one call is allowed, and it has ended
        self._format, self._call_id_seed = format, call_id_seed
        self._buffer, self._ended, self._event = "", False, Event()
        self._parser = self._parse()

    def push(self, text: str, last: bool, event: Event) -> None:
        self._buffer += text
        self._ended, self._event = last, event
        next(self._parser, None)

    def _parse(self) -> Generator[None]:
        format = self._format
        if format.thinking_begun or (format.thinking and (yield from self._accept(THINK_START))):
            yield from self._skip(_WHITESPACE)
            yield from self._emit_until(THINK_END, self._emit_reasoning)
            yield from self._skip(_WHITESPACE)
        if call_format := TOOL_CALL_FORMATS.get(format.dialect):
            opening = call_format.opening[0] if call_format.opening else ""
            # Text may come before and between the calls, unless the format has no opening marker.
            while (yield from self._emit_until(opening, self._emit_content)) and (
                yield from self._parse_calls(opening)
            ):
                if self.complete:
                    return
                if not opening:
                    break
        while True:
            self._emit_content(self._take(len(self._buffer)))
            yield

    def _parse_calls(self, opening: str) -> _Parse:
        """Returns False if what follows is not a tool call. It then stays in the buffer, as content."""
        found = False
        while not self.complete:
            skipped = yield from self._skip(_WHITESPACE + (",;" if found else "[" if opening else ""))
            if not (self._buffer.startswith("{") and (yield from self._parse_call())):
                self._buffer = self._buffer if found else opening + skipped + self._buffer
                break
            found, self.complete = True, self._format.one_call
        if found and (closing := TOOL_CALL_FORMATS[self._format.dialect].closing):
            yield from self._accept(closing[-1])
            yield from self._skip(_WHITESPACE)
        return found

    def _parse_call(self) -> _Parse:
        """Streams the arguments if the name comes first. Consumes no text unless it is a call."""
        # `emitted` is the index up to which arguments were emitted: 0 before they begin, -1 after they end.
        index = depth = emitted = 0
        in_string = escaped = False
        while depth or not index:
            if index == len(self._buffer):
                if emitted > 0:
                    emitted = self._emit_arguments(emitted, index)
                if self._ended:
                    break
                yield
                continue
            character, index = self._buffer[index], index + 1
            if in_string:
                in_string, escaped = escaped or character != '"', not escaped and character == "\\"
            elif character in "{[":
                depth += 1
                if (
                    depth == 2
                    and not emitted
                    and (prefix := _CALL_PREFIX.fullmatch(self._buffer, 0, index))
                    and self._start_call(prefix[1])
                ):
                    emitted = index - 1
            elif character in "}]":
                depth -= 1
                if depth == 1 and emitted > 0:
                    self._emit_arguments(emitted, index)
                    emitted = -1
            else:
                in_string = character == '"'
        if emitted or self._parse_complete_call(self._buffer[:index]):
            self._take(index)
            return True
        return False

    def _parse_complete_call(self, text: str) -> bool:
        with suppress(ValueError, RecursionError):
            call = json.loads(text)
            if self._start_call(call.get("name")):
                arguments = call.get("arguments", call.get("parameters", {}))
                self._event.tool_calls[-1].arguments = (
                    arguments if isinstance(arguments, str) else json.dumps(arguments)
                )
                return True
        return False

    def _start_call(self, name: object) -> bool:
        if name not in self._format.tools[:]:
            return False
        digest = blake2b(f"{self._call_id_seed} {self.num_calls}".encode(), digest_size=12).hexdigest()
        # Mistral's chat templates require ids of 9 characters.
        id = digest[:9] if self._format.dialect == "mistral" else f"call_{digest}"
        self._event.tool_calls.add(index=self.num_calls, id=id, name=str(name))
        self.num_calls += 1
        return True

    def _emit_arguments(self, start: int, stop: int) -> int:
        calls = self._event.tool_calls
        if start < stop:
            delta = calls[-1] if calls else calls.add(index=self.num_calls - 1)
            delta.arguments += self._buffer[start:stop]
        return stop

    def _emit_until(self, marker: str, emit: _Emit) -> _Parse:
        """Emits the text before the marker, less trailing whitespace. False if the marker never comes."""
        while (index := self._buffer.find(marker)) < 0 and not self._ended:
            safe = self._buffer[: partial_match_start(self._buffer, marker)].rstrip(_WHITESPACE)
            emit(self._take(len(safe)))
            yield
        emit(self._take(len(self._buffer)) if index < 0 else self._take(index).rstrip(_WHITESPACE))
        self._take(len(marker))
        return index >= 0

    def _accept(self, word: str) -> _Parse:
        while word.startswith(rest := self._buffer.lstrip(_WHITESPACE)) and rest != word and not self._ended:
            yield
        if rest.startswith(word):
            self._buffer = rest[len(word) :]
        return rest.startswith(word)

    def _skip(self, characters: str) -> Generator[None, None, str]:
        while not (rest := self._buffer.lstrip(characters)) and not self._ended:
            yield
        return self._take(len(self._buffer) - len(rest))

    def _take(self, count: int) -> str:
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return taken

    def _emit_content(self, text: str) -> None:
        self._event.text += text

    def _emit_reasoning(self, text: str) -> None:
        self._event.reasoning += text
