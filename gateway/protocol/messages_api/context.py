"""`context_management`. Of Anthropic's edits of a history, kvbaton makes the one that clears thinking."""

from typing import Annotated, Literal

from pydantic import Field

from kvbaton.gateway.protocol.base import Json, RequestModel
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType


class KeptTurns(RequestModel):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: int = Field(1, ge=1)


class ClearThinking(RequestModel):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = KeptTurns()


_Edit = Annotated[ClearThinking, ByType({"clear_thinking_20251015": ClearThinking})]


class ContextManagement(RequestModel):
    edits: Annotated[list[_Edit], FAIL_FAST] = Field([])

    def applied_to(self, messages: list[Json]) -> list[Json]:
        """A turn of the assistant lasts through its tool calls, until the user's next message."""
        limits = [e.keep.value for e in self.edits if e.keep != "all" and e.keep.type != "all"]
        turn, thoughts = 0, list[tuple[int, Json]]()
        for message in messages:
            turn += message["role"] == "user"
            thoughts += [(turn, message)] if message.get("reasoning_content") else []
        kept = set(sorted({turn for turn, _ in thoughts})[-min(limits, default=0) :])
        for turn, message in thoughts:
            if turn not in kept:
                message["reasoning_content"] = ""
        return messages
