"""The fields that say whether and how much a model reasons, and the chat template's variables for them."""

from typing import ClassVar, Literal

from pydantic import Field

from kvbaton.gateway.protocol.base import Json, RequestModel, unsupported

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def given(**variables: object) -> Json:
    return {name: value for name, value in variables.items() if value is not None}


def effort_variables(effort: ReasoningEffort | None) -> Json:
    """A template that has neither variable is not affected."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


class ReasoningOptions(RequestModel):
    """OpenAI's and OpenRouter's `reasoning`."""

    no_effect: ClassVar = {"summary", "generate_summary"}  # the reasoning is given whole
    unsupported_defaults: ClassVar = (
        unsupported("max_tokens budget_tokens")
        | unsupported("mode", "standard")
        | unsupported("exclude", False)
        | unsupported("experimental", {})
    )
    effort: ReasoningEffort | None = None
    enabled: bool | None = Field(None, exclude=True)
    context: Literal["auto", "all_turns", "current_turn"] = Field("auto", exclude=True)

    def variables(self) -> Json:
        return effort_variables(self.effort) | given(enable_thinking=self.enabled)

    def applied_to(self, messages: list[Json]) -> list[Json]:
        """The current turn lasts through its tool calls, from the user's last message."""
        if self.context != "current_turn":
            return messages
        start = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        return [message | {"reasoning_content": ""} for message in messages[:start]] + messages[start:]


class Thinking(RequestModel):
    """Anthropic's `thinking`, as servers take it in a chat."""

    no_effect: ClassVar = {"display", "block_binding"}
    unsupported_defaults: ClassVar = unsupported("budget_tokens")
    type: Literal["enabled", "adaptive", "disabled"]

    def variables(self) -> Json:
        return {"enable_thinking": self.type != "disabled"}
