"""Formats in which a call is a name, a marker, and then the arguments as JSON."""

import re
from collections.abc import Sequence
from itertools import count
from typing import ClassVar

from kvbaton.router.text.conversation import Message, with_results_in_order
from kvbaton.router.text.lark import Lark, json_rule
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import NAME, Calls, ToolCallFormat, stream_call
from kvbaton.router.text.tools import Tool


class MistralArgs(ToolCallFormat):
    """Mistral's models from 2025 on, such as Devstral."""

    name, parser_names = "mistral_args", ("mistral",)
    template_marker, opening = "[ARGS]", "[TOOL_CALLS]"
    separator, inner_markers = (opening,), ("[ARGS]", "[CALL_ID]")

    def call_id(self, digest: str) -> str:
        return digest[:9]

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [name, "[ARGS]"], []

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        if not first:
            return False  # each call has an opening marker of its own
        yield from reader.span()
        name = yield from reader.span(NAME)
        if (yield from reader.accept("[CALL_ID]")):
            yield from reader.span(NAME)
        yield from reader.accept("[ARGS]")
        return (yield from stream_call(reader, calls, name))


def _token(words: str) -> str:
    """DeepSeek's markers are written with full-width bars, and with a block for each space."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


_BEGIN, _NAME_FOLLOWS, _END = _token("tool call begin"), _token("tool sep"), _token("tool call end")


class DeepSeek(ToolCallFormat):
    """DeepSeek V3, R1 and its distilled models."""

    name, parser_names = "deepseek", ("deepseek_v3",)
    template_marker = opening = _token("tool calls begin")
    separator, closing, inner_markers = ("\n",), (_token("tool calls end"),), (_BEGIN, _NAME_FOLLOWS, _END)

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [_BEGIN, "function", _NAME_FOLLOWS, f"{name}\n```json\n"], ["\n```", _END]

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        if not (yield from reader.accept(_BEGIN, "function", _NAME_FOLLOWS)):
            return False
        name = yield from reader.span(NAME)
        yield from reader.accept("```json")
        if started := (yield from stream_call(reader, calls, name)):
            yield from reader.accept("```")
            yield from reader.accept(_END)
        return started


class MarkedCalls(ToolCallFormat):
    """The three inner markers stand before the name, before the arguments and after them."""

    separator: ClassVar[tuple[str, ...]] = ()

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        begin, arguments_follow, end = self.inner_markers
        return [begin, name, arguments_follow], [end]

    def tool_name(self, written: str) -> str:
        return written

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        begin, arguments_follow, end = self.inner_markers
        if not (yield from reader.accept(begin)):
            return False
        yield from reader.span()
        name = self.tool_name((yield from reader.span(NAME)))
        if started := (yield from reader.accept(arguments_follow)) and (
            yield from stream_call(reader, calls, name)
        ):
            yield from reader.accept(end)
        return started


class DeepSeekV31(MarkedCalls):
    name, parser_names = "deepseek_v31", ("deepseek_v31",)
    template_marker, opening = f"name{_NAME_FOLLOWS}", DeepSeek.opening
    closing, inner_markers = DeepSeek.closing, DeepSeek.inner_markers

    def fits(self, template: str) -> bool:
        """It has V3's markers, but the name comes before the middle one."""
        return bool(re.search(rf"name\W*{_NAME_FOLLOWS}", template))


class KimiK2(MarkedCalls):
    """In place of the name it writes an id, functions.NAME:NUMBER. The numbers run through the chat."""

    name, parser_names, ends_reasoning = "kimi_k2", ("kimi_k2",), True
    template_marker = opening = "<|tool_calls_section_begin|>"
    closing = ("<|tool_calls_section_end|>",)
    inner_markers = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return super().around_arguments(f"functions.{name}:0")

    def tool_name(self, written: str) -> str:
        return re.sub(r"^functions\.|:\d+$", "", written)

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        begin, arguments_follow, end = map(lark.texts, self.inner_markers)
        id = f"{rule.upper()}_ID: {lark.texts(f'functions.{tool.name}:')} /[0-9]{{1,6}}/"
        call = f"{rule}: {begin} {rule.upper()}_ID {arguments_follow} {rule}_arguments {end}"
        return f"{call}\n{id}\n{rule}_arguments: {json_rule(tool.schema)}"

    def with_own_ids(self, messages: list[Message]) -> list[Message]:
        """Its templates write a call's id and not its name, and the model copies the form of earlier ids.

        Some give each result the id of the next call, so results are put in the order of their calls.
        """
        numbers, new_ids, turns = count(), dict[str, str](), []
        for message in with_results_in_order(messages):
            calls = []
            for call in message.get("tool_calls", ()):
                start, number = f"functions.{call['function']['name']}:", next(numbers)
                new_ids[call["id"]] = call["id"] if call["id"].startswith(start) else f"{start}{number}"
                calls.append(call | {"id": new_ids[call["id"]]})
            if calls:
                message = message | {"tool_calls": calls}
            elif message.get("tool_call_id") in new_ids:
                message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
            turns.append(message)
        return turns
