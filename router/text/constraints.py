"""Structured output: builds one llguidance grammar from a request's constraint and its tools."""

from collections.abc import Sequence
from dataclasses import replace

from llguidance import regex_to_lark

from kvbaton.common.errors import KvbatonError
from kvbaton.common.reasoning_tags import ReasoningTags
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.text.lark import Lark, json_rule, literal
from kvbaton.router.text.schemas import ANY_OBJECT, enforceable
from kvbaton.router.text.tool_formats.base import ToolCallFormat
from kvbaton.router.text.tools import Tool, parse_json


def content_rule(sampling: Sampling) -> str | None:
    """The right-hand side of a Lark rule for the output's text, or None if it is unconstrained."""
    kind = sampling.WhichOneof("constraint")
    if kind == "json_schema":
        return json_rule(enforceable(parse_json(sampling.json_schema, kind), True, "The schema", kind))
    if kind == "regex":
        return f"/{regex_to_lark(sampling.regex, '')}/" if sampling.regex else '""'
    if kind == "choice":
        if not sampling.choice.texts:
            raise KvbatonError("choice is empty. Give at least one text.", param=kind)
        return " | ".join(map(literal, sampling.choice.texts))
    return None


def content_grammar(content: str | None) -> str:
    return f"start: content\ncontent: {content}\n" if content else ""


def calls_grammar(
    tools: Sequence[Tool], format: ToolCallFormat, parallel: bool, lark: Lark, content: str | None
) -> str:
    """The output is tool calls that fit their schemas, or else the `content`, if that is given."""
    either = f"start: {lark.texts(format.before_content)} content | calls\ncontent: {content}"
    start = either if content else "start: calls"
    rules = format.rules(tools, parallel, lark)
    return f"{start}\ncalls: {lark.texts(format.opening)} after_opening\n{rules}"


def strict_calls_grammar(
    tools: Sequence[Tool], format: ToolCallFormat, parallel: bool, lark: Lark, tags: ReasoningTags
) -> str:
    """The output is any text, but a call of an enforced tool in it fits that tool's schema."""
    tools = [tool if tool.enforced else replace(tool, schema=ANY_OBJECT) for tool in tools]
    return f"{format.free_text_rules(lark, tags.markers)}\n{format.rules(tools, parallel, lark)}"


def enforced(tool: Tool) -> Tool:
    schema = enforceable(tool.schema, tool.strict, f"The tool {tool.name}", "tools")
    return replace(tool, schema=schema, enforced=True)
