"""`context_management`. Of Anthropic's edits of a history, kvbaton makes the one that clears thinking."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from kvbaton.gateway.protocol.base import Json, RequestModel
from kvbaton.gateway.protocol.triggers import check_trigger
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType


class KeptTurns(RequestModel):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: int = Field(1, ge=1)


class ClearThinking(RequestModel):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = KeptTurns()


class Amount(RequestModel):
    type: Literal["input_tokens", "tool_uses"]
    value: int = Field(ge=0)


class ClearToolUses(RequestModel):
    no_effect: ClassVar = {"clear_at_least", "clear_tool_inputs"}  # below the trigger
    type: Literal["clear_tool_uses_20250919"]
    trigger: Amount = Amount(type="input_tokens", value=100_000)
    keep: Amount = Amount(type="tool_uses", value=3)
    exclude_tools: Annotated[list[str], FAIL_FAST] = Field([])

    def could_change(self, calls: list[Json]) -> bool:
        excluded = set(self.exclude_tools)
        return sum(call["function"]["name"] not in excluded for call in calls) > self.keep.value


class Compact(RequestModel):
    no_effect: ClassVar = {"instructions", "pause_after_compaction"}  # below the trigger
    type: Literal["compact_20260112"]
    trigger: Amount = Amount(type="input_tokens", value=150_000)


_EDITS = {
    "clear_thinking_20251015": ClearThinking,
    "clear_tool_uses_20250919": ClearToolUses,
    "compact_20260112": Compact,
}
_Edit = Annotated[ClearThinking | ClearToolUses | Compact, ByType(_EDITS)]
_MAX_EDITS = 16


class ContextManagement(RequestModel):
    edits: list[_Edit] = Field([], max_length=_MAX_EDITS, fail_fast=True)

    def token_trigger(self, messages: list[Json]) -> int | None:
        """The most tokens that the prompt may have. Raises if a trigger that counts tool uses is passed."""
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        triggers = [
            edit.trigger
            for edit in self.edits
            if isinstance(edit, Compact) or (isinstance(edit, ClearToolUses) and edit.could_change(calls))
        ]

        def lowest(type: str) -> int | None:
            return min((trigger.value for trigger in triggers if trigger.type == type), default=None)

        check_trigger(len(calls), lowest("tool_uses"), "tool uses")
        return lowest("input_tokens")

    def applied_to(self, messages: list[Json]) -> list[Json]:
        """A turn of the assistant lasts through its tool calls, until the user's next message."""
        keeps = [edit.keep for edit in self.edits if isinstance(edit, ClearThinking)]
        limits = [keep.value for keep in keeps if keep != "all" and keep.type != "all"]
        turn, thoughts = 0, list[tuple[int, Json]]()
        for message in messages:
            turn += message["role"] == "user"
            thoughts += [(turn, message)] if message.get("reasoning_content") else []
        kept = set(sorted({turn for turn, _ in thoughts})[-min(limits, default=0) :])
        for turn, message in thoughts:
            if turn not in kept:
                message["reasoning_content"] = ""
        return messages
