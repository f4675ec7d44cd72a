"""Formats in which a call is a name, a marker, and then the arguments as JSON."""

from collections.abc import Sequence

from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import NAME, Calls, ToolCallFormat, stream_call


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
    """DeepSeek R1 and its distilled models."""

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
