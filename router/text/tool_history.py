"""Fits tools, calls and results to a chat template that cannot take them as the client sent them."""

import re
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import groupby
from typing import Any

from kvbaton.router.text.conversation import SYSTEM_ROLES, Message
from kvbaton.router.text.tool_formats.base import ToolCallFormat
from kvbaton.router.text.tool_formats.values import dumps

Tools = list[dict[str, Any]]

_INSTRUCTIONS = """\
You may use these functions:
<tools>
{tools}
</tools>
If the user's request needs a function, write only the call:
{example}
If it needs none, or you already have the function's result, answer in plain words."""
_RESULT = "<tool_response>\n{result}\n</tool_response>"
# Without this, a small model often repeats the call that it has just made.
_AFTER_RESULTS = "Use this result. If it is enough, answer my question in plain words."


def with_tools_as_text(messages: list[Message], tools: Tools, format: ToolCallFormat) -> list[Message]:
    if not tools:
        return messages
    listed = "\n".join(dumps(tool["function"]) for tool in tools)
    example = format.write([("NAME", '{"PARAMETER": "VALUE"}')])
    instructions = _INSTRUCTIONS.format(tools=listed, example=example)
    if messages[0]["role"] in SYSTEM_ROLES:
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


def with_calls_as_text(messages: list[Message], format: ToolCallFormat) -> list[Message]:
    def as_text(message: Message) -> Message:
        functions = (call["function"] for call in message["tool_calls"])
        calls = format.write([(f["name"], dumps(f["arguments"])) for f in functions])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}

    return [as_text(message) if "tool_calls" in message else message for message in messages]


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """Results and a user's message after them become one turn, as some templates take no two in a row."""
    plain: list[Message] = []
    results: list[str] = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            results.append(_RESULT.format(result=message["content"]))
            continue
        if results and message["role"] == "user":
            message = message | {"content": "\n".join([*results, message["content"]])}
        elif results:
            plain.append({"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])})
        plain.append(message)
        results = []
    return plain[:-1]


def repairs(messages: list[Message], tools: Tools) -> Iterator[tuple[list[Message], Tools]]:
    """The chat as it is, and then with one more of the changes that some templates need each time."""
    yield messages, tools
    if (complete := list(map(_with_all_fields, tools))) != tools:
        yield messages, complete
    for repair in (_with_object_arguments, _with_short_ids, with_one_call_a_turn, with_alternating_roles):
        if (repaired := repair(messages)) != messages:
            yield (messages := repaired), complete
    if (plain := list(map(_with_text_defaults, complete))) != complete:
        yield messages, plain


def _with_all_fields(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    return tool | {
        "function": function | {"description": function.get("description") or "", "parameters": parameters}
    }


def _with_text_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template takes only a string as the default of a choice."""

    def repair(schema: Any) -> Any:
        match schema:
            case {"default": default} if not isinstance(default, str) and schema.keys() & {"enum", "oneOf"}:
                return schema | {"default": dumps(default)}
        return schema

    match tool["function"]:
        case {"parameters": {"properties": dict(properties)} as parameters}:
            repaired = {**parameters, "properties": {name: repair(each) for name, each in properties.items()}}
            return tool | {"function": tool["function"] | {"parameters": repaired}}
    return tool


def with_arguments_as_text(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates take the arguments as JSON text."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else dumps(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return _map_calls(as_text, messages)


def _with_object_arguments(messages: list[Message]) -> list[Message]:
    """The arguments of a call that was cut off are not JSON."""

    def repair(call: dict[str, Any]) -> dict[str, Any]:
        is_object = isinstance(call["function"]["arguments"], dict)
        return call if is_object else call | {"function": call["function"] | {"arguments": {}}}

    return _map_calls(repair, messages)


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(id: str) -> str:
        return id if re.fullmatch("[A-Za-z0-9]{9}", id) else blake2b(id.encode()).hexdigest()[:9]

    messages = [
        m | {"tool_call_id": short(m.get("tool_call_id", ""))} if m["role"] == "tool" else m for m in messages
    ]
    return _map_calls(lambda call: call | {"id": short(call["id"])}, messages)


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama's and gpt-oss's templates take one call in a message. Each is then followed by its own result."""
    turns: list[Message] = []
    waiting: list[dict[str, Any]] = []  # the last message's calls that have no turn yet
    first: list[Message] = []  # that message, until a call has a turn with its text and reasoning

    def add_turns(count: int) -> None:
        for call in waiting[:count]:
            turn = first.pop() if first else {"role": "assistant", "content": ""}
            turns.append(turn | {"tool_calls": [call]})
        del waiting[:count]

    for message in messages:
        ids = [call["id"] for call in waiting]
        if message["role"] != "tool":
            add_turns(len(waiting))
        elif (id := message.get("tool_call_id", "")) in ids:
            waiting.insert(0, waiting.pop(ids.index(id)))
            add_turns(1)
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting[:], first[:] = calls, [message]
        else:
            turns.append(message)
    add_turns(len(waiting))
    return turns


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """Mistral's templates take one system message, at the start, and an answer between two of the user's."""
    turns: list[Message] = []
    unanswered = False  # the user's last message has had only calls in reply
    for role, run in groupby(messages, lambda m: "tool" if "tool_calls" in m else m["role"]):
        if role == "tool":
            turns += run
            continue
        first, *others = run
        text = "\n\n".join(message["content"] for message in (first, *others))
        role = "user" if turns and role in SYSTEM_ROLES else role
        if role == "user" and turns and turns[-1]["role"] == "user":
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns += [{"role": "assistant", "content": ""}] * (role == "user" and unanswered)
            turns.append(first | {"role": role, "content": text})
        unanswered = role == "user"
    return turns


def _map_calls(change: Callable[[dict[str, Any]], dict[str, Any]], messages: list[Message]) -> list[Message]:
    return [
        m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]
