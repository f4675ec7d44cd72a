"""Harmony, the format of gpt-oss. An answer is a row of messages, each with a header:

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
or <|start|>assistant<|channel|>final<|message|>CONTENT<|return|>

The prompt has the first <|start|>assistant. A recipient makes a message a call, whatever its channel.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.common.reasoning_tags import HARMONY, REASONING_TAGS
from kvbaton.router.text.detokenizer import partial_match_start
from kvbaton.router.text.lark import Lark, json_rule, without
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import NAME, Calls, ToolCallFormat, stream_call
from kvbaton.router.text.tools import Tool

CHANNEL, ANALYSIS, MESSAGE = REASONING_TAGS[HARMONY].start_parts
END, START, CONSTRAIN = REASONING_TAGS[HARMONY].end, "<|start|>", "<|constrain|>"
CALL, RETURN = "<|call|>", "<|return|>"
HEADER_MARKERS, TURN_ENDS = (START, CHANNEL, CONSTRAIN, MESSAGE), (CALL, RETURN)

_AUTHOR, _TO = f"{START}assistant", "to="
_MARKER = "|".join(map(re.escape, (START, CHANNEL, CONSTRAIN)))
_FIELD = re.compile(rf"({_MARKER}|\b{_TO})({NAME.pattern})")
_MARKUP = re.compile(rf"({_MARKER}|\b{_TO}functions\.){NAME.pattern}")  # any other to= may be text
_BUILT_IN_RECIPIENT = re.compile(rf"\A{_TO}[a-z_.]*\s*")  # such as to=browser.open
_HEADER_WORDS = (f"{_TO}functions.", "json", "code")


class Header(NamedTuple):
    """Each is empty if the header does not have it."""

    author: str = ""
    channel: str = ""
    recipient: str = ""
    text: str = ""  # the message's text, if the model has written it with no <|message|> before it

    @property
    def is_own(self) -> bool:
        return self.author in ("", "assistant")

    @property
    def is_call(self) -> bool:
        return self.recipient.startswith("functions.")


def parse_header(reader: TextReader) -> Parse[Header]:
    """Reads nothing if no header comes next."""
    if not (yield from reader.sees_any(*HEADER_MARKERS, _TO)):
        return Header()
    parts: list[str] = []
    found = yield from reader.until(MESSAGE, parts.append, or_before=(END, *TURN_ENDS))
    fields = dict(_FIELD.findall(header := "".join(parts)))
    text = "" if found == MESSAGE else _MARKUP.sub("", header).strip()
    return Header(fields.get(START, ""), fields.get(CHANNEL, ""), fields.get(_TO, ""), text)


def without_cut_header(text: str) -> str:
    """The text of a header that a limit has ended, without what may be the start of more markup."""
    text = text[: min(partial_match_start(text, marker) for marker in (*HEADER_MARKERS, END))].rstrip()
    rest = _BUILT_IN_RECIPIENT.sub("", text)
    return "" if any(word.startswith(rest) for word in _HEADER_WORDS) else text


class Harmony(ToolCallFormat):
    name, parser_names, reasoning_format = "harmony", ("openai",), HARMONY
    template_marker, opening, before_content = CHANNEL, "", f"{CHANNEL}final{MESSAGE}"
    separator, closing, inner_markers = (CALL, _AUTHOR), (CALL,), (*HEADER_MARKERS, END, *TURN_ENDS)

    @property
    def opening_in_prompt(self) -> str:
        return START

    def text_before_calls(self, text: str, starts_line: bool) -> str:
        return f"{_AUTHOR}{CHANNEL}commentary{MESSAGE}{text}{END}"

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [f"{CHANNEL}commentary {_TO}functions.{name} {CONSTRAIN}json{MESSAGE}"], []

    def closing_rule(self, lark: Lark) -> str:
        """It is usually an end-of-sequence token, and those may come wherever the grammar may end."""
        return f"({super().closing_rule(lark)})?"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        """The model writes the recipient after the channel, and its chat template before."""
        to = f" {_TO}functions.{tool.name}"
        starts = [f"{CHANNEL}commentary{to}", f"{CHANNEL}{ANALYSIS}{to}", f"{to}{CHANNEL}commentary"]
        ends = [
            f"{kind}{MESSAGE}" for kind in (f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json", " code", "")
        ]
        header = " ".join(f"({' | '.join(map(lark.texts, texts))})" for texts in (starts, ends))
        return f"{rule}: {header} {rule}_arguments\n{rule}_arguments: {json_rule(tool.schema)}"

    def free_text_rules(self, lark: Lark, reasoning_markers: Sequence[str]) -> str:
        """A message has no header if the prompt ends inside it."""
        headers = (lark.texts(f"{CHANNEL}{name}{MESSAGE}") for name in (ANALYSIS, "commentary", "final"))
        last = f"header? TEXT ({lark.texts(RETURN)})? | after_opening"
        rules = [f"start: (header? to_end {lark.texts(_AUTHOR)})* ({last})", f"header: {' | '.join(headers)}"]
        return "\n".join(
            [*rules, f"TEXT: {without(*self.inner_markers)}", lark.text_until("to_end", END, "TEXT")]
        )

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        if not first:
            yield from reader.accept_any(CALL, END)
        header = yield from parse_header(reader)
        name = header.recipient.removeprefix("functions.")
        return bool(name) and (yield from stream_call(reader, calls, name))
