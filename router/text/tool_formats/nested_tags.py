"""MiniMax M3's format, in which objects and arrays are tags too. A mark comes before every tag.

Without the marks, a call is: <invoke name="f"><city>Oslo</city><days><item>1</item></days></invoke>
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any

from kvbaton.common.reasoning_tags import MINIMAX_M3
from kvbaton.router.text.lark import Lark, without
from kvbaton.router.text.schemas import ANNOTATIONS, Schema, problem_of, resolve, self_contained, without_null
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats.base import Calls, ParameterTypes
from kvbaton.router.text.tool_formats.tag_calls import TagCalls, properties_of
from kvbaton.router.text.tool_formats.values import dumps
from kvbaton.router.text.tools import Tool

_MARK, _ITEM = "]<]minimax[>[", "item"
_STEP = ">"  # between the keys of a path, as no key has it
_MAX_DEPTH, _MAX_REFERENCES = 64, 64
_FOLLOWED = {"object": {"properties", "required", "additionalProperties"}, "array": {"items"}}


class MiniMaxM3(TagCalls):
    name, parser_names, reasoning_format = "minimax_m3", ("minimax_m2",), MINIMAX_M3
    template_marker, opening = _MARK, f"{_MARK}<tool_call>"
    before, separator, closing = ("\n",), ("\n",), ("\n", f"{_MARK}</tool_call>")
    inner_markers = (_MARK, "<tool_call>", "</tool_call>")
    name_start, name_end, call_end = f'{_MARK}<invoke name="', '">', f"{_MARK}</invoke>"
    key_start, key_end, value_end, newline = f"{_MARK}<", ">", f"{_MARK}</", ""

    @property
    def key_pattern(self) -> re.Pattern[str]:
        return re.compile(r"[^>\/\n]*")

    def after_value_end(self, key: str) -> str:
        return key + self.key_end

    def write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return "".join(starmap(self.write_tag, value.items()))
        if isinstance(value, list):
            return "".join(self.write_tag(_ITEM, item) for item in value)
        return super().write_value(value)

    def parameter_types(self, tool: Tool) -> ParameterTypes:
        """Also those of the values inside them, each by its path of tags."""

        def inside(schema: Any, path: str, is_enforced: bool) -> Iterator[tuple[str, list[str]]]:
            for key, own in _children(without_null(schema)).items():
                is_nested = self._is_nested(own)
                yield path + key, self.types_of(own, tool.schema, is_enforced and not is_nested)
                yield from inside(own, path + key + _STEP, is_enforced and is_nested)

        root = _inlined(tool.schema)
        return dict(inside(root, "", tool.enforced and not self.unfit_constraint(root)))

    def any_tag_rules(self, rule: str, any_key: str, lark: Lark) -> str:
        value = f"({rule}_text | {rule}+ {lark.texts(self.value_end)})"
        key = f"{any_key} {lark.texts(self.key_end)}"
        text = lark.text_until(f"{rule}_text", self.value_end, without(_MARK))
        return f"{rule}: {lark.texts(self.key_start)} {key} {value} {key}\n{text}"

    def call_rules(self, rule: str, tool: Tool, lark: Lark) -> str:
        return super().call_rules(rule, replace(tool, schema=_inlined(tool.schema)), lark)

    def tag_rules(self, rule: str, key: str, schema: Any, root: Schema, lark: Lark) -> str:
        if not self._is_nested(schema):
            return super().tag_rules(rule, key, schema, root, lark)
        own, inner = without_null(schema), f"{rule}_inner"
        if own["type"] == "object":
            value, rules = inner, self.tags_rules(inner, own, root, lark)
        elif problem_of(self_contained(own["items"], root)):  # no item fits
            value, rules = '""', ""
        else:
            value, rules = f"{inner}*", self.tag_rules(inner, _ITEM, own["items"], root, lark)
        value += ' | "null"' * (own is not schema)
        start, end = lark.texts(f"{self.key_start}{key}>"), lark.texts(f"{self.value_end}{key}>")
        return f"{rule}: {start} ({value}) {end}\n{rules}"

    def parse_tags(self, reader: TextReader, calls: Calls, all_types: ParameterTypes) -> Parse[bool]:
        return (yield from self._parse_elements(reader, calls, all_types, "", has_keys=True))

    def _parse_elements(
        self, reader: TextReader, calls: Calls, all_types: ParameterTypes, path: str, has_keys: bool
    ) -> Parse[bool]:
        comma = ""
        while not (yield from reader.sees_any(self.value_end)) and (yield from reader.accept(self.key_start)):
            key = yield from reader.span(self.key_pattern)
            if not (yield from reader.accept(self.key_end)):
                return False
            calls.add_arguments(f"{comma}{dumps(key)}: " if has_keys else comma)
            if not (yield from self._parse_element(reader, calls, all_types, path + key)):
                return False
            yield from reader.span(self.key_pattern)
            yield from reader.accept(self.key_end)
            comma = ", "
        return True

    def _parse_element(
        self, reader: TextReader, calls: Calls, all_types: ParameterTypes, path: str
    ) -> Parse[bool]:
        """Reads a value, and its end tag up to the key."""
        types = all_types.get(path, [])
        nests = {"object", "array"} & set(types)
        has_tag = types != ["text"] and (yield from reader.sees_any(self.key_start))
        if not has_tag or (not nests and (yield from reader.sees_any(self.value_end))):
            return (yield from self.parse_value(reader, calls, types))
        has_item = yield from reader.sees_any(f"{self.key_start}{_ITEM}>")
        is_array = "array" in nests if len(nests) == 1 else has_item
        calls.add_arguments("[" if is_array else "{")
        is_whole = (
            path.count(_STEP) < _MAX_DEPTH
            and (yield from self._parse_elements(reader, calls, all_types, path + _STEP, not is_array))
            and (yield from reader.accept(self.value_end))
        )
        calls.add_arguments(("]" if is_array else "}") * is_whole)
        return is_whole

    def _is_nested(self, schema: Any) -> bool:
        """Whether a grammar holds it to tags. Any other object or array is then written as JSON."""
        match own := without_null(schema):
            case {"type": "object"} | {"type": "array", "items": dict()}:
                is_followed = own.keys() <= {"type", *ANNOTATIONS, *_FOLLOWED[own["type"]]}
                return is_followed and not self.unfit_constraint(own)
        return False


def _children(schema: Any) -> dict[str, Any]:
    """The schemas of the tags inside a value."""
    if not isinstance(schema, dict):
        return {}
    return properties_of(schema) or ({_ITEM: schema["items"]} if "items" in schema else {})


def _inlined(root: Schema) -> Schema:
    """With each reference replaced by its target, unless that is recursive or there are very many."""
    left = iter(range(_MAX_REFERENCES))

    def inlined(schema: Any, followed: tuple[str, ...]) -> Any:
        match schema:
            case {"$ref": reference} if schema.keys() <= {"$ref", *ANNOTATIONS} and reference not in followed:
                target = resolve(reference, root)
                if target is not None and next(left, None) is not None:
                    return inlined(target, (*followed, reference))
            case {"properties": dict(properties)}:
                return schema | {"properties": {k: inlined(each, followed) for k, each in properties.items()}}
            case {"items": items}:
                return schema | {"items": inlined(items, followed)}
            case {"anyOf": list(options)}:
                return schema | {"anyOf": [inlined(option, followed) for option in options]}
        return schema

    return dict(inlined(root, ("#",)))
