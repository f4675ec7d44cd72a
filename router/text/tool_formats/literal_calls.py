"""Formats in which a call is a name, and then its arguments in a syntax that differs from JSON."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from kvbaton.common.reasoning_tags import GEMMA4
from kvbaton.router.text.lark import Lark, json_rule
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import BEFORE_FIRST, BETWEEN, NAME, Calls, ToolCallFormat
from kvbaton.router.text.tool_formats.literal_grammar import LiteralGrammar
from kvbaton.router.text.tool_formats.literal_parser import BARE_KEY, GEMMA_QUOTE, LiteralParser
from kvbaton.router.text.tool_formats.values import arguments_of, dumps
from kvbaton.router.text.tools import Tool

_GEMMA_KEY, _PYTHON_KEY = re.compile(rf"(?!\s){BARE_KEY}+(?<!\s)"), re.compile(r"[\w.-]+")


class LiteralCalls(ToolCallFormat):
    """A subclass is also the `Syntax` of its grammar."""

    comma: ClassVar[str]

    @abstractmethod
    def write_key(self, key: str, is_argument: bool) -> str: ...

    @abstractmethod
    def write_scalar(self, value: Any) -> str: ...

    def write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{self._write_members(value, is_argument=False)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        return self.write_scalar(value)

    def write_call(self, name: str, arguments: str) -> str:
        return super().write_call(name, self._write_members(arguments_of(arguments), is_argument=True))

    def _write_members(self, members: dict[str, Any], is_argument: bool) -> str:
        return self.comma.join(
            self.write_key(k, is_argument) + self.write_value(v) for k, v in members.items()
        )


class Gemma4(LiteralCalls):
    """call:f{city:<|"|>Oslo<|"|>,days:2}"""

    name, parser_names, reasoning_format = "gemma4", ("gemma4",), GEMMA4
    template_marker = opening = "<|tool_call>"
    closing, inner_markers, end_of_turn = ("<tool_call|>",), (GEMMA_QUOTE,), "<|tool_response>"
    separator, comma = (*closing, opening), ","

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [f"call:{name}{{"], ["}"]

    def text_before_calls(self, text: str, starts_line: bool) -> str:
        return text

    def write_key(self, key: str, is_argument: bool) -> str:
        return f"{key if _GEMMA_KEY.fullmatch(key) else self.write_scalar(key)}:"

    def write_scalar(self, value: Any) -> str:
        is_plain = isinstance(value, str) and GEMMA_QUOTE not in value
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if is_plain else dumps(value)

    def spellings(self, value: Any) -> list[str]:
        """Its first templates write None for null."""
        return [self.write_value(value), *["None"] * (value is None)]

    def ordered(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)  # as its template does

    def key_rule(self, is_argument: bool) -> str:
        return f"/{BARE_KEY}+:/"

    def string_rules(self, rule: str, shortest: int, longest: int | None, lark: Lark) -> str:
        text = f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        rest = lark.text_until(f"{rule}_rest", GEMMA_QUOTE, text)
        return f"{rule}: {lark.texts(GEMMA_QUOTE)} {rule}_rest\n{rest}"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        grammar = LiteralGrammar(rule, tool.schema, self, lark)
        return f"{rule}: {lark.texts(f'call:{tool.name}')} {grammar.value(tool.schema)}\n{grammar.rules()}"

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        if not (first and (yield from reader.accept("call:"))):
            return False
        name = yield from reader.span(NAME)
        if not ((yield from reader.accept("{")) and calls.start_call(name)):
            return False
        if (yield from LiteralParser(reader, calls).members("}")):
            calls.end_call()
        return True


class Lfm2(LiteralCalls):
    """A list of Python calls: [f(city="Oslo", days=2)]"""

    name, parser_names = "lfm2", ("lfm2",)
    template_marker = opening = "<|tool_call_start|>"
    before, separator, closing, comma = ("[",), (", ",), ("]", "<|tool_call_end|>"), ", "

    def fits(self, template: str) -> bool:
        """Most of its templates list the tools, and cannot write calls."""
        return super().fits(template) or "List of tools: " in template

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [f"{name}("], [")"]

    def write_key(self, key: str, is_argument: bool) -> str:
        if not is_argument:
            return f"{dumps(key)}: "
        return f"{key if _PYTHON_KEY.fullmatch(key) else dumps(key)}="

    def write_scalar(self, value: Any) -> str:
        return dumps(value) if isinstance(value, str) else repr(value)

    def spellings(self, value: Any) -> list[str]:
        """LFM2.5 writes single quotes, and JSON inside an object."""
        single = [repr(value)] if isinstance(value, str) and value.isprintable() else []
        return list(dict.fromkeys([self.write_value(value), dumps(value), *single]))

    def ordered(self, keys: list[str]) -> list[str]:
        return keys

    def key_rule(self, is_argument: bool) -> str:
        return "/[A-Za-z0-9_]+=/" if is_argument else r'/"[^"\\\n]*": /'

    def string_rules(self, rule: str, shortest: int, longest: int | None, lark: Lark) -> str:
        schema = {"type": "string", "minLength": shortest} | (
            {} if longest is None else {"maxLength": longest}
        )
        single = rf"""/'([^'\\]|\\['"\\nrt]){{{shortest},{"" if longest is None else longest}}}'/"""
        return f"{rule}: {rule}_json | {single}\n{rule}_json: {json_rule(schema)}"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        """Constraints on the arguments as a whole need an object, which is unpacked as in f(**{"a": 1})."""
        grammar = LiteralGrammar(rule, tool.schema, self, lark)
        members = grammar.members(tool.schema, is_argument=True) or f'"**" {grammar.json(tool.schema)}'
        head, tail = self.around_arguments(tool.name)
        return f"{rule}: {lark.texts(*head)} {members} {lark.texts(*tail)}\n{grammar.rules()}"

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        yield from reader.span(BEFORE_FIRST if first else BETWEEN)
        name = yield from reader.span(NAME)
        if not ((yield from reader.accept("(")) and calls.start_call(name)):
            return False
        is_unpacked = yield from reader.accept("**", "{")
        if (yield from LiteralParser(reader, calls).members("}" if is_unpacked else ")")):
            calls.end_call()
            yield from reader.accept(")") if is_unpacked else ()
        return True
