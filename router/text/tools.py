"""Validates a chat's tools."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, excerpt
from kvbaton.protos.v1.router_pb2 import Chat


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]
    strict: bool
    definition: dict[str, Any]  # as it was given, for the template
    enforced: bool = False  # a grammar holds its calls to the schema


def parse_json(text: str, param: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise KvbatonError(f"{param} is not valid JSON: {error}.", param=param) from None


def tools_of(chat: Chat) -> list[Tool]:
    if len(chat.tools) > limits.MAX_TOOLS:
        raise KvbatonError(f"Give at most {limits.MAX_TOOLS} tools.", param="tools")
    return [_tool(parse_json(text, "tools")) for text in chat.tools]


def callable_tools(chat: Chat, tools: list[Tool]) -> list[Tool]:
    """The tools that `tool_choice` allows the model to call."""
    if chat.tool_choice not in ("", "auto", "none", "required"):
        message = f"tool_choice is auto, none, required or a function, not {excerpt(chat.tool_choice)}."
        raise KvbatonError(message, param="tool_choice")
    chosen = [tool for tool in tools if chat.tool_name in ("", tool.name)]
    if not chosen and (chat.tool_name or chat.tool_choice == "required"):
        raise KvbatonError("tool_choice asks for a tool that is not among the tools.", param="tool_choice")
    return [] if forbids_calls(chat) else chosen


def forbids_calls(chat: Chat) -> bool:
    return chat.tool_choice == "none" and not chat.tool_name


def _tool(definition: Any) -> Tool:
    match definition:
        case {"type": "function", "function": {"name": str(name), **rest}} if re.fullmatch(
            r"[\w.:-]{1,128}", name
        ):
            schema = rest.get("parameters") or {"properties": {}, "additionalProperties": False}
            if isinstance(schema, dict):
                return Tool(name, {"type": "object"} | schema, rest.get("strict") is True, definition)
    form = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
    raise KvbatonError(
        f"Each of tools is {form}, with a name of 1 to 128 letters, digits and _.:-", param="tools"
    )
