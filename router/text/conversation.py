"""A chat as templates expect it: in transformers' shapes."""

import json
from typing import Any

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, excerpt, one_of
from kvbaton.protos.v1.router_pb2 import Chat, ChatMessage, ToolCall
from kvbaton.router.text.tools import parse_json

ROLES = ("system", "developer", "user", "assistant", "tool")
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}

Turn = dict[str, Any]


def turns_of(chat: Chat) -> list[Turn]:
    if not 0 < len(chat.messages) <= limits.MAX_MESSAGES:
        raise KvbatonError(f"Give at least one message, and at most {limits.MAX_MESSAGES}.", param="messages")
    return list(map(_turn, chat.messages))


def variables_of(chat: Chat) -> dict[str, Any]:
    variables = parse_json(chat.template_kwargs or "{}", param := "chat_template_kwargs")
    if not isinstance(variables, dict) or variables.keys() & _OWN_VARIABLES:
        raise KvbatonError(
            f"{param} must be an object without {one_of(sorted(_OWN_VARIABLES))}.", param=param
        )
    return variables


def in_plain_text(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """For a template that knows no tools: all that concerns them becomes text, in Qwen's dialect."""
    plain = []
    for turn in turns:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
        parts = [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        if turn["role"] == "tool":
            plain.append({"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"})
        else:
            plain.append(
                {k: v for k, v in turn.items() if k != "tool_calls"}
                | {"content": "\n".join(filter(None, parts))}
            )
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    notice = f"These functions can be called:\n{listed}\nTo call one, write:\n{example}"
    if plain[0]["role"] in ("system", "developer"):
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{notice}"}, *plain[1:]]
    return [{"role": "system", "content": notice}, *plain]


def _turn(message: ChatMessage) -> Turn:
    if message.role not in ROLES:
        raise KvbatonError(f"The role {excerpt(message.role)} is not {one_of(ROLES)}.", param="messages")
    optional = {name: getattr(message, name) for name in ("name", "tool_call_id", "reasoning_content")}
    optional["tool_calls"] = list(map(_call, message.tool_calls))
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = parse_json(call.arguments or "{}", "arguments")
    except KvbatonError:  # a model's own broken call, sent back with the complaint
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
