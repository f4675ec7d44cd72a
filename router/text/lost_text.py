"""Finds the parts of a chat that its template leaves out without an error, and repairs the chat.

A search for a message's text in the prompt would not do: a template may trim or quote it, and "Hi" may be
there by chance. So a copy of the chat is rendered, with a number of its own added to each part.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from kvbaton.common.errors import KvbatonError
from kvbaton.router.text import tool_history
from kvbaton.router.text.call_text import with_text_before_calls
from kvbaton.router.text.conversation import SYSTEM_ROLES, Message, with_developer_as_system
from kvbaton.router.text.marks import Marks
from kvbaton.router.text.tool_formats.base import ToolCallFormat
from kvbaton.router.text.tool_history import Tools

Conversation = tuple[list[Message], Tools]
_Repair = Callable[[list[Message], Tools], Conversation]

_MARKS = Marks()


def with_nothing_lost(
    chat: Conversation, render: Callable[[Conversation], str], format: ToolCallFormat
) -> Conversation:
    """Returns `chat` itself if the template renders all of it. Raises if no repair makes it do so."""
    marked, parts = _marked(*chat)

    def lost_in(chat: Conversation) -> set[int]:
        return set(range(len(parts))) - set(map(int, _MARKS.pattern.findall(render(chat))))

    try:
        lost = lost_in(marked)
    except Exception:  # the template refuses the marks, so nothing can be learnt
        return chat
    while lost:
        for repair in _repairs(format):
            with suppress(Exception):  # the template refuses this repair
                if (repaired := repair(*marked)) != marked and (still_lost := lost_in(repaired)) < lost:
                    chat, marked, lost = repair(*chat), repaired, still_lost
                    break
        else:
            raise KvbatonError(
                f"The model's chat template leaves out {parts[min(lost)]}, so the model would not see it. "
                "Change the messages, or serve the model with another --chat-template.",
                param="messages",
            )
    return chat


def _marked(messages: list[Message], tools: Tools) -> tuple[Conversation, list[str]]:
    """Also returns what each number marks."""
    parts: list[str] = []

    def mark(part: str) -> str:
        parts.append(part)
        return _MARKS.of(len(parts) - 1)

    def marked_function(entry: dict[str, Any], part: str) -> dict[str, Any]:
        """A tool or a call. It counts as shown if its name or its arguments are."""
        function, number = dict(entry["function"]), mark(part)
        function["name"] += number
        if isinstance(arguments := function.get("arguments"), dict | str):
            function["arguments"] = (
                arguments + number if isinstance(arguments, str) else arguments | {number: ""}
            )
        return entry | {"function": function}

    def marked(message: Message) -> Message:
        message, part = dict(message), f"the text of a message with the role {message['role']}"
        if message["content"].strip():
            # An answer may begin with reasoning, which templates leave out on purpose.
            start = "" if message["role"] == "assistant" else mark(part)
            message["content"] = start + message["content"] + mark(part)
        if "tool_calls" in message:
            message["tool_calls"] = [marked_function(call, "a tool call") for call in message["tool_calls"]]
        return message

    return (list(map(marked, messages)), [marked_function(tool, "a tool") for tool in tools]), parts


def _repairs(format: ToolCallFormat) -> Iterator[_Repair]:
    """Those that change least come first."""
    calls_as_text = partial(tool_history.with_calls_as_text, format=format)
    results_as_text, alternating = tool_history.with_results_as_text, tool_history.with_alternating_roles
    no_system = partial(_with_system_as_user, start=0)

    def calls_in_their_text(messages: list[Message]) -> list[Message]:
        """In one turn, as the model wrote them."""
        return [calls_as_text([m])[0] if m["content"].strip() else m for m in messages]

    yield _in_turn(with_developer_as_system)
    yield _in_turn(_with_one_first_system_message)
    yield _in_turn(_with_one_first_system_message, partial(_with_system_as_user, start=1))
    yield _in_turn(no_system)
    yield _in_turn(tool_history.with_one_call_a_turn)
    yield _in_turn(calls_in_their_text if format.opening else with_text_before_calls)
    yield _in_turn(results_as_text)
    yield _in_turn(calls_as_text)
    yield _in_turn(calls_as_text, results_as_text)
    yield _in_turn(alternating)
    yield _in_turn(calls_as_text, results_as_text, alternating)
    yield _in_turn(calls_as_text, results_as_text, no_system, alternating)
    yield lambda messages, tools: (tool_history.with_tools_as_text(messages, tools, format), [])


def _in_turn(*changes: Callable[[list[Message]], list[Message]]) -> _Repair:
    def repair(messages: list[Message], tools: Tools) -> Conversation:
        for change in changes:
            messages = change(messages)
        return messages, tools

    return repair


def _with_one_first_system_message(messages: list[Message]) -> list[Message]:
    first = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return [_joined(*first), *messages[len(first) :]] if first else messages


def with_system_in_last_question(messages: list[Message]) -> list[Message]:
    """For a template that writes the system text there itself, but only if no other message follows."""
    system, *turns = _with_one_first_system_message(messages)
    questions = [index for index, message in enumerate(turns) if message["role"] == "user"]
    if system["role"] not in SYSTEM_ROLES or not questions or turns[-1]["role"] == "user":
        return messages
    turns[questions[-1]] = _joined(system, turns[questions[-1]]) | {"role": "user"}
    return turns


def _with_system_as_user(messages: list[Message], start: int) -> list[Message]:
    """Each system message from `start` on keeps its place, so the prefix before it stays cached.

    It joins a message of the user's beside it, as some templates take no two in a row.
    """
    turns, was_system = messages[:start], False
    for message in messages[start:]:
        if is_system := message["role"] in SYSTEM_ROLES:
            message = message | {"role": "user"}
        if (is_system or was_system) and turns and turns[-1]["role"] == message["role"] == "user":
            message = _joined(turns.pop(), message)
        turns.append(message)
        was_system = is_system
    return turns


def _joined(*messages: Message) -> Message:
    return messages[0] | {"content": "\n\n".join(filter(None, (m["content"] for m in messages)))}
