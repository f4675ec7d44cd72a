"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, field_validator

from kvbaton.client.messages import ChatOptions, Options
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol.base import Json, RequestModel, unsupported
from kvbaton.gateway.protocol.messages_api.context import ContextManagement
from kvbaton.gateway.protocol.objects import CACHE_HINTS, Content, TextPart, text_of
from kvbaton.gateway.protocol.reasoning import Thinking, given
from kvbaton.gateway.protocol.requests import Constraint, GenerationRequest
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType


class _Block(RequestModel):
    no_effect: ClassVar = {"caller", "toolset_name", "signature", "data", "status", *CACHE_HINTS}


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field({})


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field([])
    is_error: bool = False


class ThinkingBlock(_Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_BLOCKS = {"text": TextPart, "tool_use": ToolUseBlock, "tool_result": ToolResultBlock}
_BLOCKS |= {"thinking": ThinkingBlock, "redacted_thinking": ThinkingBlock}
Block = Annotated[TextPart | ToolUseBlock | ToolResultBlock | ThinkingBlock, ByType(_BLOCKS)]


class Effort(RequestModel):
    effort: str | None = None


class InputMessage(RequestModel):
    no_effect: ClassVar = CACHE_HINTS
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], FAIL_FAST]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()

    @field_validator("content", mode="before", json_schema_input_type=str | list[Block])
    @classmethod
    def _as_blocks(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _chat_messages(role: str, blocks: list[Block]) -> Iterator[Json]:
    """One turn. In a chat, each tool result is a message of its own."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        text = "Error: " * result.is_error + text_of(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    if len(blocks) > len(results) or not blocks:
        yield {
            "role": role,
            "content": text_of([block for block in blocks if isinstance(block, TextPart)]),
            "reasoning_content": "".join(b.thinking for b in blocks if isinstance(b, ThinkingBlock)),
            "tool_calls": [
                {"id": b.id, "function": {"name": b.name, "arguments": json.dumps(b.input)}}
                for b in blocks
                if isinstance(b, ToolUseBlock)
            ],
        }


# Claude Code starts its system prompt with this line. It differs each time, so no prefix would be cached.
# A value may have spaces if another entry or the line's end follows its semicolon.
_VALUE = r"[^;\r\n]{0,200};(?= *(?:[\w-]+=|[\r\n]|\Z))|[^;\s]*;?"
_BILLING_HEADER = re.compile(rf"\Ax-anthropic-billing-header:(?: *[\w-]+=(?:{_VALUE}))+ *(?:\r?\n)?")


def _system_text(system: Content) -> str:
    parts = (_BILLING_HEADER.subn("", text_of([part])) for part in system)
    return text_of([text for text, had_header in parts if text or not had_header])


class CustomTool(RequestModel):
    no_effect: ClassVar = {"defer_loading", "eager_input_streaming", *CACHE_HINTS}
    unsupported_defaults: ClassVar = {"allowed_callers": (["direct"],)}
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json = Field(serialization_alias="parameters")
    input_examples: list[Any] | None = Field(None, serialization_alias="examples")
    strict: bool | None = None

    def to_chat_tool(self) -> Json:
        function = self.model_dump(exclude={"type"}, exclude_none=True, by_alias=True)
        return {"type": "function", "function": function}


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_chat_choice(self) -> str | Json:
        if self.type == "tool":
            if not self.name:
                raise KvbatonError("tool_choice of the type tool needs a name.", param="tool_choice")
            return {"function": {"name": self.name}}
        return self.type if self.type in ("auto", "none") else "required"


class BudgetedThinking(Thinking):
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(RequestModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Effort):
    unsupported_defaults: ClassVar = unsupported("task_budget")
    format: OutputFormat | None = None


# Routing and accounting at Anthropic.
_NO_EFFECT = """betas billing_policy diagnostics fallbacks inference_geo speed
    user_profile_id workspace_id fallback_credit_token server_timeout_minutes"""


class CountTokensRequest(GenerationRequest):
    no_effect: ClassVar = GenerationRequest.no_effect | set(_NO_EFFECT.split())
    unsupported_defaults: ClassVar = (
        GenerationRequest.unsupported_defaults
        | unsupported("container compaction resumption thread")
        | unsupported("mcp_servers", [])
    )
    n: Literal[1] = 1
    messages: list[InputMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: Content = Field([])
    stop_sequences: Annotated[list[str], FAIL_FAST] = Field([])
    tools: list[Annotated[CustomTool, ByType({"custom": CustomTool}, missing="custom")]] = Field(
        [], max_length=limits.MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: BudgetedThinking | None = None
    context_management: ContextManagement = ContextManagement()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: Json = Field({})

    def chat(self) -> list[Json]:
        """Messages of one role that follow each other are one turn, as at Anthropic."""
        turns: list[tuple[str, list[Block]]] = []
        last_user = max((i for i, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.role == "system" and message.clear_at != "never" and index < last_user:
                continue
            if not turns or turns[-1][0] != message.role:
                turns.append((message.role, []))
            turns[-1][1].extend(message.content)
        system = [{"role": "system", "content": text}] if (text := _system_text(self.system)) else []
        messages = [message for turn in turns for message in _chat_messages(*turn)]
        return [*system, *self.context_management.applied_to(messages)]

    def chat_options(self) -> ChatOptions:
        variables = self.thinking.variables() if self.thinking else {}
        for config in (self.output_config, *(message.output_config for message in self.messages)):
            variables |= given(reasoning_effort=config.effort)
        return {
            "tools": [tool.to_chat_tool() for tool in self.tools],
            "tool_choice": self.tool_choice.to_chat_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": variables | self.chat_template_kwargs or None,
            "continue_final_message": self.messages[-1].role == "assistant",
        }


class MessagesRequest(CountTokensRequest):
    max_tokens: int

    def options(self) -> Options:
        stop = [*(self.stop or ()), *filter(None, self.stop_sequences)]
        return cast(
            Options, {**super().options(), **self.chat_options(), "stop": stop, "fit_max_tokens": True}
        )

    def reasoning_budget(self) -> int | None:
        return self.thinking.budget_tokens if self.thinking and self.thinking.type != "disabled" else None

    def _constraints(self) -> list[Constraint]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return super()._constraints() + [(name, "json_schema", f.schema_) for name, f in formats.items() if f]
