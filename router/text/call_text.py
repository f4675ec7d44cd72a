"""Keeps the text beside a message's tool calls, for a template that drops it or puts it after the results."""

from collections.abc import Callable

from kvbaton.router.text.conversation import Message
from kvbaton.router.text.marks import Marks
from kvbaton.router.text.tool_formats.base import ToolCallFormat

_MARKS = Marks()


def rendered_with_call_text(
    messages: list[Message], render: Callable[[list[Message]], str], format: ToolCallFormat
) -> str:
    """Puts each text into the prompt where the model wrote it: before the opening of its first call.

    So the template still writes the calls, their ids and their results. A mark on the call's name finds it.
    """
    texts = {i: m["content"] for i, m in enumerate(messages) if "tool_calls" in m and m["content"]}

    def marked(index: int, message: Message) -> Message:
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": _MARKS.of(index) + first["function"]["name"]}
        return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}

    rendered = render([marked(i, m) if i in texts else m for i, m in enumerate(messages)])
    *pieces, end = _MARKS.pattern.split(rendered)
    prompt = []
    for piece, index in zip(pieces[::2], pieces[1::2], strict=True):
        before, found, after = piece.rpartition(format.opening_in_prompt)
        if found and (text := texts.pop(int(index), "")).strip():
            before += format.text_before_calls(text, starts_line=before.endswith("\n"))
        prompt += [before, found, after]
    return "".join([*prompt, end])


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """For Llama's format, in which a call has no opening and is a whole turn."""
    turns = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return turns
