"""Formats that have a tag for each argument. A string is written without quotes."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from kvbaton.common.errors import KvbatonError
from kvbaton.router.text.lark import Lark, json_rule
from kvbaton.router.text.schemas import ANNOTATIONS, json_types, problem_of, self_contained
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import NAME, Calls, ParameterTypes, ToolCallFormat
from kvbaton.router.text.tool_formats.values import (
    PYTHON_CONSTANTS,
    arguments_of,
    as_json,
    dumps,
    string_adder,
)
from kvbaton.router.text.tools import Tool

# Keywords that constrain the arguments as a whole, which a sequence of tags cannot follow.
_OF_THE_WHOLE = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const", "minProperties", "maxProperties"}


class TagCalls(ToolCallFormat):
    """A call is: name_start, name, name_end, newline, its arguments, call_end.

    An argument is: key_start, key, key_end, padding, value, padding, value_end, newline.
    """

    name_start: ClassVar[str]
    name_end: ClassVar[str]
    call_end: ClassVar[str]
    key_start: ClassVar[str]
    key_end: ClassVar[str]  # the parser takes any whitespace between the tags in it
    value_end: ClassVar[str]
    newline: ClassVar[str] = "\n"
    padding: ClassVar[str] = ""

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [f"{self.name_start}{name}{self.name_end}{self.newline}"], [self.call_end]

    def after_key(self, is_text: bool) -> str:
        return self.key_end + self.padding

    @property
    def key_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"[^{self.key_end[0]}\n]*")

    def parameter_types(self, tool: Tool) -> ParameterTypes:
        is_json = tool.enforced and not self._unfit_constraint(tool)
        return {
            key: ["text"] if self._is_text(own) else ["json"] if is_json else json_types(own, tool.schema)
            for key, own in _properties(tool).items()
        }

    def write_call(self, name: str, arguments: str) -> str:
        tags = []
        for key, value in arguments_of(arguments).items():
            is_text = isinstance(value, str)
            tags += [self.key_start, key, self.after_key(is_text), value if is_text else dumps(value)]
            tags += [self.padding, self.value_end, self.newline]
        return super().write_call(name, "".join(tags))

    def rules(self, tools: Sequence[Tool], parallel: bool, lark: Lark) -> str:
        key = f"{lark.texts(self.key_start)} /{self.key_pattern.pattern[:-1]}+/"
        after_key = " | ".join(sorted({lark.texts(self.after_key(is_text)) for is_text in (True, False)}))
        any_rule = f"any_parameter: {key} ({after_key}) text_value {lark.texts(self.newline)}"
        text_rule = lark.text_until("text_value", self.value_end)
        return f"{super().rules(tools, parallel, lark)}{text_rule}\n{any_rule}\n"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        properties, unfit = _properties(tool), self._unfit_constraint(tool)
        if unfit and tool.strict:
            what = f"The tool {tool.name} has a constraint at #/{unfit[:80]}"
            why = "that cannot be enforced in this model's format of calls"
            raise KvbatonError(f"{what} {why}. Change the schema, or leave strict out.", param="tools")
        tags, rules = [], []
        for index, (key, schema) in enumerate(() if unfit else properties.items()):
            if problem_of(self_contained(schema, tool.schema)):  # no value fits this optional one
                continue
            value = f"{rule}_{index}"
            rules.append(self._value_rules(value, schema, tool, lark))
            start = lark.texts(f"{self.key_start}{key}{self.after_key(self._is_text(schema))}")
            tag = f"{start} {value} {lark.texts(self.newline)}"
            tags.append(tag if key in tool.schema.get("required", ()) else f"({tag})?")
        if unfit or not (properties or tool.schema.get("additionalProperties") is False):
            tags = ["any_parameter*"]
        head, tail = self.around_arguments(tool.name)
        return "\n".join([f"{rule}: {lark.texts(*head)} {' '.join(tags)} {lark.texts(*tail)}", *rules])

    def _value_rules(self, rule: str, schema: Any, tool: Tool, lark: Lark) -> str:
        """Defines `rule` as a value and its end tag."""
        end = self.padding + self.value_end
        if self._is_text(schema):
            choices = (lark.texts(f"{choice}{end}") for choice in schema.get("enum", ()))
            return f"{rule}: {' | '.join(choices) or 'text_value'}"
        own = self_contained(schema, tool.schema)
        values = [f"{rule}_json", *map(lark.texts, _python_constants(own))]
        return f"{rule}: ({' | '.join(values)}) {lark.texts(end)}\n{rule}_json: {json_rule(own)}"

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        name = yield from self.parse_name(reader, first)
        if not calls.start_call(name):
            return False
        all_types, comma = calls.parameter_types(name), ""
        calls.add_arguments("{")
        while (yield from reader.accept(self.key_start)):
            key = yield from reader.span(self.key_pattern)
            types = yield from self.parse_after_key(reader, all_types.get(key, []))
            calls.add_arguments(f"{comma}{dumps(key)}: ")
            if not (yield from self._parse_value(reader, calls, types)):
                return True
            comma = ", "
        has_end = self.call_end and (yield from reader.accept(self.call_end))
        if has_end or (yield from reader.sees_any(self.closing[-1])):
            calls.add_arguments("}")
            calls.end_call()
        return True

    def parse_name(self, reader: TextReader, first: bool) -> Parse[str]:
        """Empty if no call comes next."""
        if not (yield from reader.accept(self.name_start)):
            return ""
        name = yield from reader.span(NAME)
        return name if (yield from reader.accept(self.name_end)) else ""

    def parse_after_key(self, reader: TextReader, types: list[str]) -> Parse[list[str]]:
        """Takes the types that the schema gives the value, and returns those to parse it by."""
        yield from reader.accept(*re.findall(r"[^>\s]*>", self.key_end))
        if (yield from reader.sees(self.padding)):
            reader.position += len(self.padding)
        return types

    def _parse_value(self, reader: TextReader, calls: Calls, types: list[str]) -> Parse[bool]:
        """False if the output ends inside it."""
        if types == ["text"]:
            calls.add_arguments('"')
            closed = bool((yield from reader.until(self.value_end, string_adder(calls), self.padding)))
            calls.add_arguments('"' * closed)
            return closed
        parts: list[str] = []
        if types == ["json"] and (yield from reader.sees_any(*'{["')):  # a string in it may have the end tag
            yield from reader.json(parts.append)
        closed = bool((yield from reader.until(self.value_end, parts.append, self.padding)))
        calls.add_arguments(as_json("".join(parts), types) * closed)
        return closed

    def _is_text(self, schema: Any) -> bool:
        """Whether it is any string, or one of some strings that can be written without quotes.

        Under a grammar, other strings are quoted.
        """
        return (
            isinstance(schema, dict)
            and schema.get("type") == "string"
            and schema.keys() <= {"type", "enum", *ANNOTATIONS}
            and isinstance(choices := schema.get("enum", []), list)
            and all(isinstance(choice, str) and self.value_end not in choice for choice in choices)
        )

    def _unfit_constraint(self, tool: Tool) -> str:
        """The path of a constraint that a sequence of tags cannot follow, if there is one."""
        properties, schema = _properties(tool), tool.schema
        paths = sorted(_OF_THE_WHOLE & schema.keys())
        paths += [
            f"properties/{key}"
            for key in [*properties, *schema.get("required", ())]
            if key not in properties or not self.key_pattern.fullmatch(key)
        ]
        if not properties and schema.get("additionalProperties") not in (None, True, False, {}):
            paths.append("additionalProperties")
        return next(iter(paths), "")


def _python_constants(schema: dict[str, Any]) -> Iterator[str]:
    """Those that fit the schema. Qwen's templates write True, False and None, and so its models do."""
    types = json_types(schema, schema)
    if not types or {"boolean", "null"} & set(types):
        for word, text in PYTHON_CONSTANTS.items():
            if not problem_of(schema | {"const": json.loads(text)}):
                yield word


def _properties(tool: Tool) -> dict[str, Any]:
    return found if isinstance(found := tool.schema.get("properties"), dict) else {}
