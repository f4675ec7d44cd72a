"""Formats that have a tag for each argument. A string is written without quotes."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, ClassVar

from kvbaton.common.errors import KvbatonError
from kvbaton.router.text.lark import Lark, json_rule, literal
from kvbaton.router.text.schemas import (
    ANNOTATIONS,
    Schema,
    json_types,
    problem_of,
    self_contained,
    without_null,
)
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

    def after_value_end(self, key: str) -> str:
        return self.newline

    @property
    def key_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"[^{self.key_end[0]}\n]*")

    def parameter_types(self, tool: Tool) -> ParameterTypes:
        is_enforced = tool.enforced and not self.unfit_constraint(tool.schema)
        properties = properties_of(tool.schema).items()
        return {key: self.types_of(schema, tool.schema, is_enforced) for key, schema in properties}

    def types_of(self, schema: Any, root: Schema, is_enforced: bool) -> list[str]:
        if self._is_text(schema):
            return ["text"]
        is_json = is_enforced and not self._is_text(without_null(schema))
        return ["json"] if is_json else json_types(schema, root)

    def write_call(self, name: str, arguments: str) -> str:
        return super().write_call(name, "".join(starmap(self.write_tag, arguments_of(arguments).items())))

    def write_tag(self, key: str, value: Any) -> str:
        start = f"{self.key_start}{key}{self.after_key(isinstance(value, str))}"
        return f"{start}{self.write_value(value)}{self.padding}{self.value_end}{self.after_value_end(key)}"

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) else dumps(value)

    def rules(self, tools: Sequence[Tool], parallel: bool, lark: Lark) -> str:
        text_rule = lark.text_until("text_value", self.value_end)
        any_rules = self.any_tag_rules("any_parameter", f"/{self.key_pattern.pattern[:-1]}+/", lark)
        return f"{super().rules(tools, parallel, lark)}{text_rule}\n{any_rules}\n"

    def any_tag_rules(self, rule: str, any_key: str, lark: Lark) -> str:
        after_key = " | ".join(sorted({lark.texts(self.after_key(is_text)) for is_text in (True, False)}))
        start = f"{lark.texts(self.key_start)} {any_key} ({after_key})"
        return f"{rule}: {start} text_value {lark.texts(self.newline)}"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        if (unfit := self.unfit_constraint(tool.schema)) and tool.strict:
            what = f"The tool {tool.name} has a constraint at #/{unfit[:80]}"
            why = "that cannot be enforced in this model's format of calls"
            raise KvbatonError(f"{what} {why}. Change the schema, or leave strict out.", param="tools")
        head, tail = self.around_arguments(tool.name)
        tags = self.tags_rules(f"{rule}_tags", {} if unfit else tool.schema, tool.schema, lark)
        return f"{rule}: {lark.texts(*head)} {rule}_tags {lark.texts(*tail)}\n{tags}"

    def tags_rules(self, rule: str, schema: Schema, root: Schema, lark: Lark) -> str:
        """Defines `rule` as the tags of an object's members."""
        if not (properties := properties_of(schema)) and schema.get("additionalProperties") is not False:
            return f"{rule}: any_parameter*"
        tags, rules = [], []
        for index, (key, own) in enumerate(properties.items()):
            if not problem_of(self_contained(own, root)):  # otherwise no value fits this optional one
                tags.append(f"{rule}_{index}{'' if key in schema.get('required', ()) else '?'}")
                rules.append(self.tag_rules(f"{rule}_{index}", key, own, root, lark))
        return "\n".join([f"{rule}: {' '.join(tags) or literal('')}", *rules])

    def tag_rules(self, rule: str, key: str, schema: Any, root: Schema, lark: Lark) -> str:
        """Defines `rule` as one tag with its value."""
        end, own = self.padding + self.value_end, self_contained(schema, root)
        texts, others, rules = [], [], []
        if self._is_text(text := without_null(schema)):
            texts = [lark.texts(choice + end) for choice in text.get("enum", ())] or ["text_value"]
            others = [lark.texts(word + end) for word in ("null", "None") if text is not schema]
        else:
            values = [f"{rule}_json", *map(literal, _python_constants(own))]
            others, rules = [f"({' | '.join(values)}) {lark.texts(end)}"], [f"{rule}_json: {json_rule(own)}"]
        tags = (
            f"{lark.texts(self.key_start + key + self.after_key(is_text))} ({' | '.join(values)})"
            for is_text, values in ((True, texts), (False, others))
            if values
        )
        return "\n".join([f"{rule}: ({' | '.join(tags)}) {lark.texts(self.after_value_end(key))}", *rules])

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        name = yield from self.parse_name(reader, first)
        if not calls.start_call(name):
            return False
        calls.add_arguments("{")
        if not (yield from self.parse_tags(reader, calls, calls.parameter_types(name))):
            return True
        has_end = self.call_end and (yield from reader.accept(self.call_end))
        if has_end or (yield from reader.sees_any(self.closing[-1])):
            calls.add_arguments("}")
            calls.end_call()
        return True

    def parse_tags(self, reader: TextReader, calls: Calls, all_types: ParameterTypes) -> Parse[bool]:
        """Adds them as an object's members. False if the output ends inside one."""
        comma = ""
        while (yield from reader.accept(self.key_start)):
            key = yield from reader.span(self.key_pattern)
            types = yield from self.parse_after_key(reader, all_types.get(key, []))
            calls.add_arguments(f"{comma}{dumps(key)}: ")
            if not (yield from self.parse_value(reader, calls, types)):
                return False
            comma = ", "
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

    def parse_value(self, reader: TextReader, calls: Calls, types: list[str]) -> Parse[bool]:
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

    def unfit_constraint(self, schema: Schema) -> str:
        """The path of a constraint that a sequence of tags cannot follow, if there is one."""
        properties = properties_of(schema)
        paths = sorted(_OF_THE_WHOLE & schema.keys())
        paths += [
            f"properties/{key}"
            for key in [*properties, *schema.get("required", ())]
            if key not in properties or not self.key_pattern.fullmatch(key)
        ]
        if not properties and schema.get("additionalProperties") not in (None, True, False, {}):
            paths.append("additionalProperties")
        return next(iter(paths), "")


def _python_constants(schema: Schema) -> Iterator[str]:
    """Those that fit the schema. Qwen's templates write True, False and None, and so its models do."""
    types = json_types(schema, schema)
    if not types or {"boolean", "null"} & set(types):
        for word, text in PYTHON_CONSTANTS.items():
            if not problem_of(schema | {"const": json.loads(text)}):
                yield word


def properties_of(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}
