"""The families that write a tag for each argument. tag_calls.py has what they share."""

from typing import ClassVar

from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import NAME
from kvbaton.router.text.tool_formats.tag_calls import TagCalls

_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


class QwenXml(TagCalls):
    """Qwen3-Coder, Qwen3.5 and Nemotron 3."""

    name, parser_names = "qwen_xml", ("qwen3_coder", "qwen3_xml")
    template_marker, opening = "<parameter=", "<tool_call>"
    before, closing = ("\n",), ("\n", "</tool_call>")
    separator = (*closing, "\n", opening, *before)
    name_start, name_end, call_end = "<function=", ">", "</function>"
    key_start, key_end, value_end, padding = "<parameter=", ">", "</parameter>", "\n"


class Glm45(TagCalls):
    """GLM-4.5 and 4.6."""

    parser_names: ClassVar[tuple[str, ...]]
    separator: ClassVar[tuple[str, ...]]
    name, parser_names = "glm45", ("glm45",)
    template_marker, opening, closing = "<arg_key>", "<tool_call>", ("</tool_call>",)
    separator = (*closing, "\n", opening)
    name_start = name_end = call_end = ""
    key_start, key_end, value_end = "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"
    inner_markers = (key_start, *key_end.split(), value_end)
    end_of_turn = "<|observation|>"

    def parse_name(self, reader: TextReader, first: bool) -> Parse[str]:
        if not first:
            return ""  # each call has an opening marker of its own
        yield from reader.span()
        name = yield from reader.span(NAME)
        return name if (yield from reader.sees_any(self.key_start, *self.closing)) else ""


class Glm47(Glm45):
    """GLM-4.7 and 5, which write no newlines."""

    name, parser_names = "glm47", ("glm47", "glm45")
    template_marker = key_end = "</arg_key><arg_value>"
    separator, newline = (*Glm45.closing, Glm45.opening), ""


class MiniMaxM2(TagCalls):
    name, parser_names = "minimax_m2", ("minimax_m2",)
    template_marker = opening = "<minimax:tool_call>"
    before, separator, closing = ("\n",), ("\n",), ("\n", "</minimax:tool_call>")
    name_start, name_end, call_end = '<invoke name="', '">', "</invoke>"
    key_start, key_end, value_end = '<parameter name="', '">', "</parameter>"


class DeepSeekV32(TagCalls):
    """DSML, in which each tag says whether its value is a string."""

    name, parser_names = "deepseek_v32", ("deepseek_v32",)
    template_marker, opening, inner_markers = _DSML, f"<{_DSML}function_calls>", (_DSML,)
    before, separator, closing = ("\n",), ("\n",), ("\n", f"</{_DSML}function_calls>")
    name_start, name_end, call_end = f'<{_DSML}invoke name="', '">', f"</{_DSML}invoke>"
    key_start, key_end, value_end = f'<{_DSML}parameter name="', '">', f"</{_DSML}parameter>"

    def after_key(self, is_text: bool) -> str:
        return '" string="true">' if is_text else '" string="false">'

    def parse_after_key(self, reader: TextReader, types: list[str]) -> Parse[list[str]]:
        if (yield from reader.accept(*self.after_key(is_text=True).split())):
            return ["text"]
        if (yield from reader.accept(*self.after_key(is_text=False).split())):
            return types if types == ["json"] else []
        return (yield from super().parse_after_key(reader, types))


class DeepSeekV4(DeepSeekV32):
    name, parser_names = "deepseek_v4", ("deepseek_v4",)
    template_marker = opening = f"<{_DSML}tool_calls>"
    closing = ("\n", f"</{_DSML}tool_calls>")

    def fits(self, template: str) -> bool:
        """Its templates join the opening from pieces."""
        return _DSML in template and "tool_calls>" in template
