"""Formats in which a call is one JSON object, with the name and the arguments."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

from pydantic_core import from_json

from kvbaton.router.text.lark import Lark
from kvbaton.router.text.text_reader import SPACES, Parse, TextReader
from kvbaton.router.text.tool_formats.base import (
    BEFORE_FIRST,
    BETWEEN,
    NAME,
    Calls,
    ToolCallFormat,
    stream_call,
)


class JsonCalls(ToolCallFormat):
    arguments_key: ClassVar[str] = "arguments"

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [f'{{"name": "{name}", "{self.arguments_key}": '], ["}"]

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        yield from reader.span(BETWEEN if not first else BEFORE_FIRST if self.opening else SPACES)
        start = reader.position
        if (yield from self._stream(reader, calls)):
            return True
        reader.position = start
        return (yield from reader.sees("{")) and (yield from self._parse_whole(reader, calls))

    def _stream(self, reader: TextReader, calls: Calls) -> Parse[bool]:
        """For a call that has its name first."""
        if not (yield from reader.accept("{", '"name"', ":", '"')):
            return False
        name = yield from reader.span(NAME)
        for key in ('"arguments"', '"parameters"'):
            if (yield from reader.accept('"', ",", key, ":")) and (
                yield from stream_call(reader, calls, name)
            ):
                if not (yield from reader.accept("}")) and (yield from reader.accept(",")):
                    yield from reader.json(lambda _: None, depth=1)  # further keys, such as an id
                return True
        return False

    def _parse_whole(self, reader: TextReader, calls: Calls) -> Parse[bool]:
        parts: list[str] = []
        yield from reader.json(parts.append)
        with suppress(ValueError):
            call = from_json("".join(parts), allow_inf_nan=False)
            arguments = call.get("arguments") or call.get("parameters") or {}
            if isinstance(name := call.get("name"), str) and calls.start_call(name):
                calls.add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
                calls.end_call()
                return True
        return False


class Hermes(JsonCalls):
    """Also Qwen 2.5, Qwen 3, QwQ and SmolLM."""

    name, parser_names = "qwen", ("hermes", "qwen3_json")
    template_marker = opening = "<tool_call>"
    before, closing = ("\n",), ("\n", "</tool_call>")
    separator = (*closing, "\n", opening, *before)

    def parse_closing(self, reader: TextReader) -> Parse[None]:
        yield from reader.accept("]")  # SmolLM2 writes a list of calls
        yield from super().parse_closing(reader)


class Mistral(JsonCalls):
    name, parser_names = "mistral", ("mistral",)
    template_marker = opening = "[TOOL_CALLS]"
    before, separator, closing = ("[",), (", ",), ("]",)

    def call_id(self, digest: str) -> str:
        return digest[:9]  # its chat templates take no other length


class Granite(JsonCalls):
    name, parser_names = "granite", ("granite",)
    template_marker = opening = "<|tool_call|>"
    before, separator, closing = ("[",), (", ",), ("]",)


class NemotronNano(JsonCalls):
    """Nemotron Nano 2."""

    name, parser_names = "nemotron", ("nemotron_json",)
    template_marker = opening = "<TOOLCALL>"
    before, separator, closing = ("[",), (", ",), ("]", "</TOOLCALL>")


class Llama(JsonCalls):
    name, parser_names = "llama", ("llama3_json", "llama4_json")
    template_marker, opening, separator, arguments_key = '"parameters": ', "", ("; ",), "parameters"

    def free_text_rules(self, lark: Lark, reasoning_markers: Sequence[str]) -> str:
        return "start: after_opening TEXT | PLAIN?\nPLAIN: /\\s*[^\\s{](?s:.*)/\nTEXT: /([^{\\s,;][^{]*)?/"

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        yield from reader.accept("<|python_tag|>")  # it is in the text only if special tokens are kept
        return (yield from super().parse_call(reader, calls, first))
