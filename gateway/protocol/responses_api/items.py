"""The items of a conversation, and the chat messages that they make."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from kvbaton.gateway.protocol.base import Json, JsonView, RequestModel
from kvbaton.gateway.protocol.objects import Content, TextPart, text_of
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType


class _Item(RequestModel):
    no_effect: ClassVar = {"id", "status", "phase", "caller", "parsed_arguments", "provider_data"}
    unsupported_defaults: ClassVar = {"namespace": ("",)}


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class FunctionOutputItem(_Item):
    no_effect: ClassVar = _Item.no_effect | {"name"}
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Content


class ReasoningItem(_Item):
    no_effect: ClassVar = _Item.no_effect | {"encrypted_content"}  # only its maker can read that
    type: Literal["reasoning"]
    content: Annotated[list[TextPart], FAIL_FAST] = Field([])
    summary: Annotated[list[TextPart], FAIL_FAST] = Field([])


class ItemReference(RequestModel):
    type: Literal["item_reference"]
    id: str


Item = MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem
_CLASSES = {
    "message": MessageItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
    "reasoning": ReasoningItem,
    "item_reference": ItemReference,
}
InputItem = Annotated[Item | ItemReference, ByType(_CLASSES, missing="message")]


def output_item(item: JsonView) -> Item:
    """An item of a response that the gateway has made."""
    found: Item = _CLASSES[item["type"]].model_validate(item)  # type: ignore[attr-defined]
    return found


def extended(messages: list[Json], items: Iterable[Item]) -> list[Json]:
    """The messages, and then those of the items. A turn's reasoning, text and calls are one message."""
    added: list[Json] = []

    def assistant(unless_it_has: set[str]) -> Json:
        if not added or added[-1]["role"] != "assistant" or any(map(added[-1].get, unless_it_has)):
            added.append({"role": "assistant", "content": [], "tool_calls": []})
        return added[-1]

    for item in items:
        match item:
            case ReasoningItem():
                if text := text_of([*(item.content or item.summary)]):
                    assistant({"content", "tool_calls", "reasoning_content"})["reasoning_content"] = text
            case MessageItem(role="assistant"):
                assistant(set())["content"].extend(item.content)
            case MessageItem():
                added.append({"role": item.role, "content": item.content})
            case FunctionCallItem():
                function = {"name": item.name, "arguments": item.arguments}
                assistant(set())["tool_calls"].append({"id": item.call_id, "function": function})
            case FunctionOutputItem():
                added.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
    return [*messages, *(message | {"content": text_of(message["content"])} for message in added)]
