"""Structured output: builds one llguidance grammar from a request's constraint and its tools."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import regex_to_lark

from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.text.tools import Tool, ToolCallFormat, parse_json

# JSON whitespace is fixed. If it were flexible, a model that is unsure could write whitespace forever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def content_rule(sampling: Sampling) -> str | None:
    """The right-hand side of a Lark rule for the output's text, or None if it is unconstrained."""
    kind = sampling.WhichOneof("constraint")
    if kind == "json_schema":
        return _json(parse_json(sampling.json_schema, kind), kind)
    if kind == "regex":
        return f"/{regex_to_lark(sampling.regex, '')}/" if sampling.regex else '""'
    if kind == "choice":
        if not sampling.choice.texts:
            raise KvbatonError("choice is empty. Give at least one text.", param=kind)
        return " | ".join(map(_literal, sampling.choice.texts))
    return None


def build_grammar(content: str | None, calls: str | None) -> str:
    """A grammar that accepts either the content or tool calls. `calls` comes from `tool_call_rules`."""
    starts = ["content"] * bool(content) + ["calls"] * bool(calls)
    grammar = f"start: {' | '.join(starts)}\n" + (f"content: {content}\n" if content else "") + (calls or "")
    return grammar if starts else ""


def tool_call_rules(
    tools: Sequence[Tool], format: ToolCallFormat, parallel: bool, token_id: Callable[[str], int | None]
) -> str:
    """Lark rules that define `calls`. Added tokens appear by id, as llguidance never matches their text."""

    def terminals(parts: Sequence[str]) -> str:
        ids = map(token_id, parts)
        return " ".join(_literal(p) if id is None else f"<[{id}]>" for p, id in zip(parts, ids, strict=True))

    more_calls = f"({terminals(format.separator)} call)*" if parallel else ""
    rules = [f"calls: {terminals(format.opening)} call {more_calls} {terminals(format.closing)}"]
    prefixes = (f'{{"name": {_literal(tool.name)}, "{format.arguments_key}": ' for tool in tools)
    rules.append(
        "call: " + " | ".join(f'{_literal(prefix)} arguments_{i} "}}"' for i, prefix in enumerate(prefixes))
    )
    rules += [f"arguments_{i}: {_json(tool.schema, 'tools')}" for i, tool in enumerate(tools)]
    return "\n".join(rules) + "\n"


def _json(schema: Any, param: str) -> str:
    if not isinstance(schema, dict):
        raise KvbatonError("A JSON schema must be an object.", param=param)
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
