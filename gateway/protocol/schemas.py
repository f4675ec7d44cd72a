"""The shapes of the replies, for /openapi.json. A test compares real replies with them."""

from typing import Any, Literal

from pydantic import BaseModel

from kvbaton.gateway.protocol.base import Json
from kvbaton.gateway.protocol.messages_api.request import ThinkingBlock, ToolUseBlock
from kvbaton.gateway.protocol.objects import TextPart, ToolCall
from kvbaton.gateway.protocol.responses_api.items import FunctionCallItem, MessageItem, ReasoningItem


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Error(BaseModel):
    error: ErrorDetail


class AnthropicError(Error):
    type: Literal["error"]
    request_id: str


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: dict[str, list[Any] | None] | None


class TextChoice(_Choice):
    text: str
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice):
    message: AssistantMessage


class _Completion(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage
    timings: dict[str, float] = {}


class Completion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(BaseModel):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[MessageItem | FunctionCallItem | ReasoningItem]
    previous_response_id: str | None
    store: bool
    metadata: Json
    usage: ResponseUsage


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class MessageUsage(BaseModel):
    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class Message(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextPart | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(BaseModel):
    input_tokens: int


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]


class Text(BaseModel):
    prompt: str


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Version(BaseModel):
    version: str


class Health(BaseModel):
    status: Literal["ok"]


class Targets(BaseModel):
    targets: list[str]
    labels: dict[str, str]
