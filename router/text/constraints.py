"""Writes what a request demands of its answer as one llguidance grammar."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import regex_to_lark

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.text.tools import Dialect, Tool, parse_json

# One way to space JSON. With a choice, a model that is unsure can write whitespace for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def content_rule(sampling: Sampling) -> str | None:
    """The right-hand side of a Lark rule for the answer's text."""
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


def grammar_of(content: str | None, calls: str | None) -> str:
    """Either will do. `calls` has a rule of that name."""
    starts = ["content"] * bool(content) + ["calls"] * bool(calls)
    grammar = f"start: {' | '.join(starts)}\n" + (f"content: {content}\n" if content else "") + (calls or "")
    if len(grammar) > limits.MAX_GRAMMAR_LENGTH:
        raise KvbatonError(
            f"The constraint is over {limits.MAX_GRAMMAR_LENGTH:,} characters. Give a smaller one."
        )
    return grammar if starts else ""


def call_rules(
    tools: Sequence[Tool], dialect: Dialect, several: bool, token_id: Callable[[str], int | None]
) -> str:
    """llguidance matches an added token by its id alone, never by its text."""

    def words(parts: Sequence[str]) -> str:
        ids = map(token_id, parts)
        return " ".join(_literal(p) if id is None else f"<[{id}]>" for p, id in zip(parts, ids, strict=True))

    further = f"({words(dialect.between)} call)*" if several else ""
    rules = [f"calls: {words(dialect.opening)} call {further} {words(dialect.closing)}"]
    heads = (f'{{"name": {_literal(tool.name)}, "{dialect.arguments}": ' for tool in tools)
    rules.append(
        "call: " + " | ".join(f'{_literal(head)} arguments_{i} "}}"' for i, head in enumerate(heads))
    )
    rules += [f"arguments_{i}: {_json(tool.schema, 'tools')}" for i, tool in enumerate(tools)]
    return "\n".join(rules) + "\n"


def _json(schema: Any, param: str) -> str:
    if not isinstance(schema, dict):
        raise KvbatonError("A JSON schema must be an object.", param=param)
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
