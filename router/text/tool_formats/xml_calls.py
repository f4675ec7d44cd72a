"""Qwen3-Coder's format, which has a tag for each argument. A string is written without quotes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from kvbaton.common.errors import KvbatonError
from kvbaton.router.text.lark import Lark, json_rule, literal
from kvbaton.router.text.schemas import ANNOTATIONS, json_types, problem_of, property_schema
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import NAME, Calls, ParameterTypes, ToolCallFormat
from kvbaton.router.text.tools import Tool

_KEY, _END = re.compile(r"[^>\n]*"), "</parameter>"
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as the chat template writes them
# Keywords that constrain the arguments as a whole, which a sequence of tags cannot follow.
_OF_THE_WHOLE = {"$ref", "allOf", "anyOf", "oneOf", "enum", "const", "minProperties", "maxProperties"}


class QwenXml(ToolCallFormat):
    name, parser_names = "qwen_xml", ("qwen3_coder", "qwen3_xml")
    template_marker, opening = "<parameter=", "<tool_call>"
    before, closing = ("\n",), ("\n", "</tool_call>")
    separator = (*closing, "\n", opening, *before)

    def around_arguments(self, name: str) -> tuple[Sequence[str], Sequence[str]]:
        return [f"<function={name}>\n"], ["</function>"]

    def parameter_types(self, tool: Tool) -> ParameterTypes:
        is_json = tool.enforced and not _unfit_constraint(tool)
        return {
            key: ["text"] if _is_text(schema) else ["json"] if is_json else json_types(schema, tool.schema)
            for key, schema in _properties(tool).items()
        }

    def write_call(self, name: str, arguments: str) -> str:
        values = {}
        with suppress(ValueError, AttributeError):
            values = {k: v if isinstance(v, str) else _dumps(v) for k, v in json.loads(arguments).items()}
        return super().write_call(name, "".join(f"<parameter={k}>\n{v}\n{_END}\n" for k, v in values.items()))

    def rules(self, tools: Sequence[Tool], parallel: bool, lark: Lark) -> str:
        # A lazy rule ends at its first match.
        text_rule = f"text_value[lazy]: /(?s:.*)/ {literal(_END)}\n"
        any_rule = 'any_parameter: "<parameter=" /[^>\\n]+/ ">\\n" text_value "\\n"\n'
        return super().rules(tools, parallel, lark) + text_rule + any_rule

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        properties, unfit = _properties(tool), _unfit_constraint(tool)
        if unfit and tool.strict:
            what = f"The tool {tool.name} has a constraint at #/{unfit[:80]}"
            why = "that cannot be enforced in this model's format of calls"
            raise KvbatonError(f"{what} {why}. Change the schema, or leave strict out.", param="tools")
        tags, rules = [], []
        for index, (key, schema) in enumerate(() if unfit else properties.items()):
            if problem_of(own := property_schema(tool.schema, key)):  # no value fits this optional one
                continue
            value, end = f"{rule}_{index}", literal(f"\n{_END}")
            if not _is_text(schema):
                rules += [f"{value}: {value}_json {end}"]
                rules += [f"{value}_json: {json_rule(own)}"]
            elif choices := schema.get("enum"):
                rules += [f"{value}: " + " | ".join(literal(f"{choice}\n{_END}") for choice in choices)]
            else:
                rules += [f"{value}: text_value"]
            tag = lark.texts(f"<parameter={key}>\n") + f' {value} "\\n"'
            tags.append(tag if key in tool.schema.get("required", ()) else f"({tag})?")
        if unfit or not (properties or tool.schema.get("additionalProperties") is False):
            tags = ["any_parameter*"]
        head, tail = self.around_arguments(tool.name)
        return "\n".join([f"{rule}: {lark.texts(*head)} {' '.join(tags)} {lark.texts(*tail)}", *rules])

    def parse_call(self, reader: TextReader, calls: Calls, first: bool) -> Parse[bool]:
        if not (yield from reader.accept("<function=")):
            return False
        name = yield from reader.span(NAME)
        if not ((yield from reader.accept(">")) and calls.start_call(name)):
            return False
        types, comma = calls.parameter_types(name), ""
        calls.add_arguments("{")
        while (yield from reader.accept("<parameter=")):
            key = yield from reader.span(_KEY)
            yield from reader.accept(">")
            if (yield from reader.sees("\n")):
                reader.position += 1
            calls.add_arguments(f"{comma}{_dumps(key)}: ")
            if not (yield from _parse_value(reader, calls, types.get(key, []))):
                return True
            comma = ", "
        if (yield from reader.accept("</function>")) or (yield from reader.accept(self.closing[-1])):
            calls.add_arguments("}")
            calls.end_call()
        return True


def _parse_value(reader: TextReader, calls: Calls, types: list[str]) -> Parse[bool]:
    """False if the output ends inside it."""
    if types == ["text"]:
        calls.add_arguments('"')
        closed = yield from reader.until(
            _END, lambda text: calls.add_arguments(_dumps(text)[1:-1]), strip=False
        )
        calls.add_arguments('"' * closed)
    else:
        parts: list[str] = []
        end = f"\n{_END}" if types == ["json"] else _END  # a string in JSON may have the tag, but no newline
        closed = yield from reader.until(end, parts.append, strip=False)
        calls.add_arguments(_as_json("".join(parts), types) * closed)
    return closed


def _as_json(text: str, types: list[str]) -> str:
    """The text is taken as a string if it is not JSON, or if only a string fits the parameter."""
    with suppress(ValueError):
        value = from_json(written := _PYTHON_CONSTANTS.get(text.strip(), text.strip()), allow_inf_nan=False)
        if "string" not in types or (
            not isinstance(value, str) and json_types({"const": value}, {})[0] in types
        ):
            return written
    return _dumps(text)


def _unfit_constraint(tool: Tool) -> str:
    """The path of a constraint that a sequence of tags cannot follow, if there is one."""
    properties, schema = _properties(tool), tool.schema
    paths = sorted(_OF_THE_WHOLE & schema.keys())
    paths += [
        f"properties/{key}"
        for key in [*properties, *schema.get("required", ())]
        if key not in properties or not _KEY.fullmatch(key)
    ]
    if not properties and schema.get("additionalProperties") not in (None, True, False, {}):
        paths.append("additionalProperties")
    return next(iter(paths), "")


def _properties(tool: Tool) -> dict[str, Any]:
    return found if isinstance(found := tool.schema.get("properties"), dict) else {}


def _is_text(schema: Any) -> bool:
    """Whether it is any string, or one of some strings. Under a grammar, other strings are quoted."""
    return (
        isinstance(schema, dict)
        and schema.get("type") == "string"
        and schema.keys() <= {"type", "enum", *ANNOTATIONS}
    )


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
