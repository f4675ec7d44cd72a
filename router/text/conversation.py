"""Converts a chat to the message dicts that chat templates expect, as transformers passes them."""

from itertools import groupby
from typing import Any

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, excerpt, one_of
from kvbaton.protos.v1.router_pb2 import Chat, ChatMessage, ToolCall
from kvbaton.router.text.tools import parse_json

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_RESERVED_KWARGS = {"messages", "tools", "add_generation_prompt"}

Message = dict[str, Any]


def messages_of(chat: Chat) -> list[Message]:
    if not 0 < len(chat.messages) <= limits.MAX_MESSAGES:
        raise KvbatonError(f"Give at least one message, and at most {limits.MAX_MESSAGES}.", param="messages")
    return list(map(_message_dict, chat.messages))


def template_kwargs_of(chat: Chat) -> dict[str, Any]:
    template_kwargs = parse_json(chat.template_kwargs or "{}", param := "chat_template_kwargs")
    if not isinstance(template_kwargs, dict) or template_kwargs.keys() & _RESERVED_KWARGS:
        raise KvbatonError(
            f"{param} must be an object without {one_of(sorted(_RESERVED_KWARGS))}.", param=param
        )
    return template_kwargs


def with_developer_as_system(messages: list[Message]) -> list[Message]:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Each run of results is in the order of the calls before it."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = turns[-1].get("tool_calls", ()) if is_result and turns else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        turns += sorted(run, key=lambda message: places.get(message.get("tool_call_id"), len(calls)))
    return turns


def _message_dict(message: ChatMessage) -> Message:
    if message.role not in ROLES:
        raise KvbatonError(f"The role {excerpt(message.role)} is not {one_of(ROLES)}.", param="messages")
    optional = {name: getattr(message, name) for name in ("name", "tool_call_id", "reasoning_content")}
    optional["tool_calls"] = list(map(_tool_call_dict, message.tool_calls))
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _tool_call_dict(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = parse_json(call.arguments or "{}", "arguments")
    except KvbatonError:  # the client may be sending back a malformed call that the model made
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
