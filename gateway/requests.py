"""OpenAI's request bodies. Only shapes are checked here; the router judges the values."""

from typing import Annotated, Any, ClassVar, cast

from pydantic import Field, field_validator

from kvbaton.client.messages import ChatOptions, Options, Prompt
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.shapes import (
    ANY_OBJECT,
    Json,
    Message,
    NamedTool,
    Object,
    ResponseFormat,
    StreamOptions,
    StructuredOutputs,
)

_TokenKey = Annotated[int, Field(strict=False)]  # a JSON key is a string
_FAST = Field(fail_fast=True)  # or a million bad items make a million errors, while every stream waits
_OPTIONS = set(Options.__annotations__)


class Body(Object):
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
    logit_bias: Annotated[dict[_TokenKey, float], _FAST] | None = None
    stop: Annotated[list[str], _FAST] | None = None
    stop_token_ids: Annotated[list[int], _FAST] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], _FAST] | None = None
    # Labels for the caller's own records. They have no effect on an answer at OpenAI either.
    user: str | None = None
    metadata: Annotated[dict[str, str], _FAST] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def options(self) -> Options:
        options = self.model_dump(include=_OPTIONS, exclude_none=True)
        if len(constraints := self._constraints()) > 1:
            names = [field for field, _, _ in constraints]
            raise KvbatonError(f"Give one constraint, not {' and '.join(names)}.", param=names[1])
        return cast(Options, options | {option: value for _, option, value in constraints})

    def in_own_terms(self, error: KvbatonError) -> KvbatonError:
        """With the name that this body has for the option at fault."""
        fields = {option: field for field, option, _ in self._constraints()}
        return KvbatonError(error.message, error.code, fields.get(error.param or "", error.param))

    def _constraints(self) -> list[tuple[str, str, object]]:
        """Each that was given: its field, its option and its value."""
        vllm = self.structured_outputs or StructuredOutputs.model_construct()
        every = [
            ("response_format", "json_schema", self.response_format and self.response_format.wanted()),
            ("structured_outputs", "json_schema", vllm.json_),
            ("structured_outputs", "json_schema", ANY_OBJECT if vllm.json_object else None),
            ("structured_outputs", "regex", vllm.regex),
            ("structured_outputs", "choice", vllm.choice),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
        ]
        return [each for each in every if each[2] is not None]

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class CompletionBody(Body):
    unsupported: ClassVar = {
        "best_of": (1,),
        "logprobs": (False,),
        "suffix": ("",),
    }
    prompt: list[Any]
    max_tokens: int = 16
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)  # alternatives

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_one(p: Any) -> bool:
            return isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int})

        if is_one(prompt):
            return [prompt]
        if not isinstance(prompt, list) or not all(map(is_one, prompt[: limits.MAX_PROMPTS])):
            raise ValueError("must be a string, a list of token ids, or a list of either")
        if len(prompt) > limits.MAX_PROMPTS:
            raise ValueError(f"must be token ids, or at most {limits.MAX_PROMPTS} prompts")
        return prompt

    def options(self) -> Options:
        return super().options() | {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs}

    def prompts(self) -> list[Prompt]:
        return self.prompt


class _Chat(Object):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: Annotated[list[Json], _FAST] | None = None
    chat_template_kwargs: Json | None = None

    def chat(self) -> list[Json]:
        return [message.model_dump() for message in self.messages]


class ChatBody(Body, _Chat):
    unsupported: ClassVar = {
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: str | NamedTool | None = None
    parallel_tool_calls: bool | None = None

    def options(self) -> Options:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options() | {"max_tokens": limit}

    def prompts(self) -> list[Prompt]:
        return [self.chat()]


class TokenizeBody(_Chat):
    """vLLM's."""

    unsupported: ClassVar = {"add_generation_prompt": (True,), "return_token_strs": (False,)}
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None

    def text_or_chat(self) -> str | list[Json]:
        if (self.prompt is None) == (not self.messages):
            raise KvbatonError("Give either prompt or messages.", param="prompt")
        if self.messages and self.add_special_tokens:
            raise KvbatonError("A chat's template adds its special tokens.", param="add_special_tokens")
        return self.chat() if self.prompt is None else self.prompt

    def chat_options(self) -> ChatOptions:
        return {"tools": self.tools, "chat_template_kwargs": self.chat_template_kwargs}


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Annotated[list[int], _FAST]
