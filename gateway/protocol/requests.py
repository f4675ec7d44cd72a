"""OpenAI's request bodies. Only their types are checked here; the router validates the values."""

from typing import Annotated, Any, ClassVar, cast

from pydantic import Field, field_validator

from kvbaton.client.messages import ChatOptions, Options, Prompt
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol.objects import (
    ANY_OBJECT,
    ChatMessage,
    Json,
    NamedToolChoice,
    OpenAIBaseModel,
    ResponseFormat,
    StreamOptions,
    StructuredOutputs,
)

_TokenKey = Annotated[int, Field(strict=False)]  # a JSON key is a string
# Stops at the first bad item. Collecting a million errors would block the event loop, and so every request.
_FAIL_FAST = Field(fail_fast=True)
_OPTIONS = set(Options.__annotations__)


class GenerationRequest(OpenAIBaseModel):
    """The fields that completion and chat requests share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[_TokenKey, float], _FAIL_FAST] | None = None
    stop: Annotated[list[str], _FAIL_FAST] | None = None
    stop_token_ids: Annotated[list[int], _FAIL_FAST] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], _FAIL_FAST] | None = None
    # Labels for the caller's own records. They have no effect on the output at OpenAI either.
    user: str | None = None
    metadata: Annotated[dict[str, str], _FAIL_FAST] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def options(self) -> Options:
        options = self.model_dump(include=_OPTIONS, exclude_none=True)
        if len(constraints := self._constraints()) > 1:
            names = [field for field, _, _ in constraints]
            raise KvbatonError(f"Give one constraint, not {' and '.join(names)}.", param=names[1])
        return cast(Options, options | {option: value for _, option, value in constraints})

    def http_params(self) -> dict[str, str]:
        """This request's field for each client option that has another name, for use in errors."""
        return {option: field for field, option, _ in self._constraints()}

    def _constraints(self) -> list[tuple[str, str, object]]:
        """For each constraint that was given: its HTTP field, its client option and its value."""
        vllm = self.structured_outputs or StructuredOutputs.model_construct()
        candidates = [
            ("response_format", "json_schema", self.response_format and self.response_format.to_schema()),
            ("structured_outputs", "json_schema", vllm.json_),
            ("structured_outputs", "json_schema", ANY_OBJECT if vllm.json_object else None),
            ("structured_outputs", "regex", vllm.regex),
            ("structured_outputs", "choice", vllm.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
        ]
        return [candidate for candidate in candidates if candidate[2] is not None]

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class CompletionRequest(GenerationRequest):
    unsupported_defaults: ClassVar = {
        "best_of": (1,),
        "logprobs": (False,),
        "suffix": ("",),
    }
    prompt: list[Any]
    max_tokens: int = 16
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)  # the number of alternatives

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_single_prompt(p: Any) -> bool:
            return isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int})

        if is_single_prompt(prompt):
            return [prompt]
        if not isinstance(prompt, list) or not all(map(is_single_prompt, prompt[: limits.MAX_PROMPTS])):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        if len(prompt) > limits.MAX_PROMPTS:
            raise ValueError(f"must be token ids, or at most {limits.MAX_PROMPTS} prompts")
        return prompt

    def options(self) -> Options:
        return super().options() | {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}

    def prompts(self) -> list[Prompt]:
        return self.prompt


class _ChatFields(OpenAIBaseModel):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: Annotated[list[Json], _FAIL_FAST] | None = None
    chat_template_kwargs: Json | None = None

    def chat(self) -> list[Json]:
        return [message.model_dump() for message in self.messages]


class ChatCompletionRequest(GenerationRequest, _ChatFields):
    unsupported_defaults: ClassVar = {
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: str | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None

    def options(self) -> Options:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options() | {"max_tokens": limit}

    def prompts(self) -> list[Prompt]:
        return [self.chat()]


class TokenizeRequest(_ChatFields):
    """The body of vLLM's /tokenize."""

    unsupported_defaults: ClassVar = {"add_generation_prompt": (True,), "return_token_strs": (False,)}
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None

    def text_or_chat(self) -> str | list[Json]:
        if (self.prompt is None) == (not self.messages):
            raise KvbatonError("Give either prompt or messages.", param="prompt")
        if self.messages and self.add_special_tokens:
            raise KvbatonError("A chat's template adds its special tokens.", param="add_special_tokens")
        return self.chat() if self.prompt is None else self.prompt

    def chat_options(self) -> ChatOptions:
        return {"tools": self.tools, "chat_template_kwargs": self.chat_template_kwargs}


class DetokenizeRequest(OpenAIBaseModel):
    model: str | None = None
    tokens: Annotated[list[int], _FAIL_FAST]
