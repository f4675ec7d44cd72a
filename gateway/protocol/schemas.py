"""The types of the replies. mypy checks the code that builds them, and /openapi.json is made from them."""

from typing import Any, Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict  # pydantic cannot read that of `typing` before Python 3.12

from kvbaton.client.messages import FinishReason
from kvbaton.gateway.protocol.base import Json

# OpenAI's completions and chat

Call = TypeVar("Call")  # a whole tool call, or a part of one in a stream


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetail


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]


class Totals(TypedDict):
    usage: Usage
    timings: NotRequired[dict[str, float]]


class _Choice(TypedDict):
    index: int
    logprobs: dict[str, list[Any] | None] | None
    finish_reason: FinishReason | None  # null only before a stream's end


class TextChoice(_Choice):
    text: str
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class AssistantToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantContent(TypedDict, Generic[Call]):
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Call]]


class AssistantMessage(AssistantContent[AssistantToolCall]):
    role: Literal["assistant"]
    refusal: None


class ChatChoice(_Choice):
    message: AssistantMessage


class CompletionHeader(TypedDict):
    id: str
    created: int
    model: str


class Completion(CompletionHeader, Totals):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ChatCompletion(CompletionHeader, Totals):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


# OpenAI's responses

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: list[Json]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class ItemHeader(TypedDict):
    id: str
    status: ItemStatus


class OutputMessage(ItemHeader):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(ItemHeader):
    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]


class OutputFunctionCall(ItemHeader):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseSettings(TypedDict):
    """The fields of the request that a response repeats."""

    instructions: str | None
    previous_response_id: str | None
    metadata: Json
    max_output_tokens: int | None
    reasoning: Json
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    temperature: float | None
    top_p: float | None
    text: Json


class StartedResponse(ResponseSettings):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal[ItemStatus, "failed"]
    output: list[OutputItem]
    error: dict[str, str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    usage: ResponseUsage | None
    store: bool


class Response(StartedResponse):
    completed_at: int


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


# Anthropic's messages


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: NotRequired[str]  # an event of a stream has none


class TextContent(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingContent(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


MessageContent = TextContent | ThinkingContent | ToolUseContent
StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageHeader(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str


class MessageStop(TypedDict):
    stop_reason: StopReason
    stop_sequence: str | None


class Message(MessageHeader, MessageStop):
    content: list[MessageContent]
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


# The other routes


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class Text(TypedDict):
    prompt: str


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Version(TypedDict):
    version: str


class Health(TypedDict):
    status: Literal["ok"]


class Targets(TypedDict):
    targets: list[str]
    labels: dict[str, str]
