"""What a tool call format does: it writes calls, gives a grammar for them, and parses them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

from kvbaton.common.reasoning_tags import THINK
from kvbaton.router.text.conversation import Message
from kvbaton.router.text.lark import Lark, json_rule, without
from kvbaton.router.text.text_reader import WHITESPACE, Parse, TextReader
from kvbaton.router.text.tools import Tool

NAME = re.compile(r"[\w.:-]*")
BEFORE_FIRST, BETWEEN = (
    re.compile(rf"[{WHITESPACE}\[]*"),
    re.compile(f"[{WHITESPACE},;]*"),
)  # in a list of calls
ParameterTypes = dict[str, list[str]]  # as in `AnswerFormat.parameter_types`


class Calls(Protocol):
    """Receives the calls that a format parses."""

    def start_call(self, name: str) -> bool:
        """False if there is no such tool."""

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None:
        """The arguments are complete."""

    def parameter_types(self, name: str) -> ParameterTypes: ...


class ToolCallFormat(ABC):
    """Calls are written as: opening, before, call, separator, call, ..., closing.

    Texts are split into parts, because a part may be a single added token.
    """

    name: ClassVar[str]
    parser_names: ClassVar[tuple[str, ...]]  # for --tool-call-parser; they are vLLM's
    template_marker: ClassVar[str]  # a chat template that contains this text uses this format
    opening: ClassVar[str]  # if empty, the calls are the whole output, or in harmony whole messages
    before: ClassVar[tuple[str, ...]] = ()
    separator: ClassVar[tuple[str, ...]]
    closing: ClassVar[tuple[str, ...]] = ()
    inner_markers: ClassVar[tuple[str, ...]] = ()  # texts inside a call or a part that may be special tokens
    end_of_turn: ClassVar[str] = ""  # after calls, it ends the output even if it is no end-of-sequence token
    before_content: ClassVar[str] = ""  # what the model writes first if it neither reasons nor calls
    reasoning_format: ClassVar[str] = THINK
    ends_reasoning: ClassVar[bool] = False  # the opening does, even if the reasoning has had no end tag

    @property
    def markers(self) -> set[str]:
        parts = (self.opening, *self.before, *self.separator, *self.closing)
        return {*parts, *self.inner_markers, self.end_of_turn}

    @property
    def opening_in_prompt(self) -> str:
        """What a chat template begins a message's calls with."""
        return self.opening

    def fits(self, template: str) -> bool:
        return self.template_marker in template

    def text_before_calls(self, text: str, starts_line: bool) -> str:
        """How the model writes a text before calls. `starts_line` says that without it they start a line."""
        return text + "\n" * starts_line

    def with_own_ids(self, messages: list[Message]) -> list[Message]:
        """A history with the call ids that the model was trained on."""
        return messages

    def call_id(self, digest: str) -> str:
        return f"call_{digest}"

    def parameter_types(self, tool: Tool) -> ParameterTypes | None:
        """None if the format writes arguments as JSON, which shows the types."""
        return None

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Takes each call's name, and its arguments as JSON."""
        texts = "".join(self.separator).join(self.write_call(*call) for call in calls)
        return "".join([self.opening, *self.before, texts, *self.closing])

    def rules(self, tools: Sequence[Tool], parallel: bool, lark: Lark) -> str:
        """Lark rules that define `after_opening`."""
        more = f"({lark.texts(*self.separator)} call)*" if parallel else ""
        rules = [f"after_opening: {lark.texts(*self.before)} call {more} {self.closing_rule(lark)}"]
        rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(tools))))
        rules += [self.call_rules(f"call_{i}", tool, lark) for i, tool in enumerate(tools)]
        return "\n".join(rules) + "\n"

    def closing_rule(self, lark: Lark) -> str:
        return lark.texts(*self.closing)

    def free_text_rules(self, lark: Lark, reasoning_markers: Sequence[str]) -> str:
        """Lark rules that define `start` as any output in which `after_opening` follows each opening."""
        # Text never matches a special token, so those that reasoning needs are listed.
        tags = [f"TEXT {lark.texts(marker)}" for marker in reasoning_markers if marker in lark.token_ids]
        start = f"start: ({' | '.join(['to_opening after_opening', *tags])})* TEXT"
        return f"{start}\nTEXT: {without(self.opening)}\n{lark.text_until('to_opening', self.opening)}"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        head, tail = self.around_arguments(tool.name)
        call = f"{rule}: {lark.texts(*head)} {rule}_arguments {lark.texts(*tail)}"
        return f"{call}\n{rule}_arguments: {json_rule(tool.schema)}"

    def write_call(self, name: str, arguments: str) -> str:
        head, tail = self.around_arguments(name)
        return "".join([*head, arguments, *tail])

    @abstractmethod
    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        """A call's texts before and after its arguments."""

    @abstractmethod
    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        """Reads one call after an opening marker or another call. False if it has started none."""

    def parse_closing(self, reader: TextReader) -> Parse[None]:
        for part in filter(str.strip, self.closing):
            yield from reader.accept(part)


def stream_call(reader: TextReader, calls: Calls, name: str) -> Parse[bool]:
    """Starts the call if a JSON object comes next, and streams that as its arguments."""
    yield from reader.span()
    if not ((yield from reader.sees("{")) and calls.start_call(name)):
        return False
    if (yield from reader.json(calls.add_arguments)):
        calls.end_call()
    return True
