"""Streams arguments that are written as literals of Python, of Gemma 4 or of JSON, and adds them as JSON."""

import re

from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import Calls
from kvbaton.router.text.tool_formats.values import as_json, dumps, string_adder

GEMMA_QUOTE = '<|"|>'  # nothing is escaped between two of these
BARE_KEY = r"""[^:=,{}\[\]<"'\n]"""  # a character of a key without quotes

_QUOTES = (GEMMA_QUOTE, '"', "'")
_KEY_ENDS = {")": re.compile("[^=,()]*"), "}": re.compile("[^:,{}]*")}  # by the closing bracket
_WORD_ENDS = {bracket: re.compile(rf"[^,\{bracket}]*") for bracket in ")]}"}
_HEX_ESCAPE = re.compile(r"u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}")
_MAX_DEPTH = 64


class LiteralParser:
    """Each method returns False if the output ends inside its part, or breaks the syntax."""

    def __init__(self, reader: TextReader, calls: Calls) -> None:
        self._reader, self._add, self._add_to_string = reader, calls.add_arguments, string_adder(calls)

    def members(self, closing: str, depth: int = 0) -> Parse[bool]:
        """An object's members, or with ")" a call's, after the opening bracket."""
        return (yield from self._elements(closing, depth, has_keys=True))

    def _elements(self, closing: str, depth: int, has_keys: bool) -> Parse[bool]:
        reader, comma = self._reader, ""
        self._add("{" if has_keys else "[")
        while not (yield from reader.accept(closing)):
            self._add(comma)
            if (has_keys and not (yield from self._key(closing))) or not (
                yield from self._value(closing, depth)
            ):
                return False
            if not ((yield from reader.accept(",")) or (yield from reader.sees_any(closing))):
                return False
            comma = ", "
        self._add("}" if has_keys else "]")
        return True

    def _key(self, closing: str) -> Parse[bool]:
        reader = self._reader
        if quote := (yield from reader.accept_any(*_QUOTES)):
            is_whole = yield from self._string(quote)
        else:
            key = yield from reader.span(_KEY_ENDS[closing])
            self._add(dumps(key.strip()) * (is_whole := not reader.ran_out))
        is_whole = is_whole and bool((yield from reader.accept_any(":", "=")))
        self._add(": " * is_whole)
        return is_whole

    def _value(self, closing: str, depth: int) -> Parse[bool]:
        reader = self._reader
        start = yield from reader.accept_any(*_QUOTES, *"{[(")
        if start in _QUOTES:
            return (yield from self._string(start))
        if start:
            end = "}])"["{[(".index(start)]
            return depth < _MAX_DEPTH and (yield from self._elements(end, depth + 1, has_keys=start == "{"))
        word = yield from reader.span(_WORD_ENDS[closing])
        self._add(as_json(word.strip(), []) * (not reader.ran_out))
        return not reader.ran_out

    def _string(self, quote: str) -> Parse[bool]:
        reader, escapes = self._reader, () if quote == GEMMA_QUOTE else ("\\",)
        self._add('"')
        while found := (yield from reader.until(quote, self._add_to_string, "", or_before=escapes)):
            if found != quote:
                yield from self._escape()
            # LFM2.5's template does not escape quotes, so one in the middle of a string is taken as text.
            elif not escapes or (yield from reader.sees_any(*",:=)]}")) or reader.ran_out:
                self._add('"')
                return True
            else:
                self._add_to_string(quote)
        return False

    def _escape(self) -> Parse[None]:
        reader = self._reader
        reader.position += 1
        letter = yield from reader.peek(1)
        if letter in ("u", "x") and (
            code := _HEX_ESCAPE.match((yield from reader.peek(3 if letter == "x" else 5)))
        ):
            reader.position += len(code[0])
            self._add(f"\\u{code[0][1:]:0>4}")
        elif letter and letter in "\"'\\/bfnrt":
            reader.position += 1
            self._add(letter if letter == "'" else f"\\{letter}")
        else:  # as in Python, the backslash stays
            self._add_to_string("\\")
