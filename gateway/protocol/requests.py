"""OpenAI's request bodies. Only their types are checked here; the router validates the values."""

from typing import Annotated, Any, ClassVar, cast

from pydantic import Field, ValidationInfo, field_validator

from kvbaton.client.messages import ChatOptions, Options, Prompt
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol.base import Json, RequestModel, unsupported
from kvbaton.gateway.protocol.objects import (
    ANY_OBJECT,
    AllowedToolsChoice,
    ChatMessage,
    NamedToolChoice,
    ResponseFormat,
    StreamOptions,
    StructuredOutputs,
    ToolJson,
)
from kvbaton.gateway.protocol.other_fields import NO_EFFECT, UNSUPPORTED
from kvbaton.gateway.protocol.reasoning import (
    ReasoningEffort,
    ReasoningOptions,
    Thinking,
    effort_variables,
    given,
)
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType

_TokenKey = Annotated[int, Field(strict=False)]  # a JSON key is a string
_OPTIONS = set(Options.__annotations__)
Constraint = tuple[str, str, object]  # its HTTP field, its client option and its value


class GenerationRequest(RequestModel):
    """The fields that every route for generation has."""

    no_effect: ClassVar = NO_EFFECT
    unsupported_defaults: ClassVar = UNSUPPORTED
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
    do_sample: bool = Field(True, description="That of transformers. False needs a temperature of 0.")
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int = Field(-1, description="llama.cpp's. With a penalty it must be -1, for all tokens.")
    logit_bias: Annotated[dict[_TokenKey, float], FAIL_FAST] | None = None
    stop: Annotated[list[str], FAIL_FAST] | None = None
    stop_token_ids: Annotated[list[int], FAIL_FAST] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], FAIL_FAST] | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        """An empty string is how some clients say that they have none."""
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list) else stops

    @field_validator("do_sample")
    @classmethod
    def _agrees_with_the_sampler(cls, do_sample: bool, info: ValidationInfo) -> bool:
        if not (do_sample or info.data.get("temperature") == 0 or info.data.get("top_k") == 1):
            raise ValueError("false is not supported by itself. Set temperature to 0")
        return do_sample

    @field_validator("repeat_last_n")
    @classmethod
    def _limits_no_penalty(cls, count: int, info: ValidationInfo) -> int:
        neutral = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
        if count != -1 and any(info.data.get(name) not in (None, off) for name, off in neutral.items()):
            raise ValueError("is not supported, as a penalty counts all tokens. Leave it out")
        return count

    def reasoning_budget(self) -> int | None:
        """The most tokens of reasoning."""
        return None

    def options(self) -> Options:
        options = self.model_dump(include=_OPTIONS - {"tools", "tool_choice"}, exclude_none=True)
        if len(constraints := self._constraints()) > 1:
            names = [field for field, _, _ in constraints]
            raise KvbatonError(f"Give one constraint, not {' and '.join(names)}.", param=names[1])
        return cast(Options, options | {option: value for _, option, value in constraints})

    def http_params(self) -> dict[str, str]:
        """This request's field for each client option that has another name, for use in errors."""
        return {option: field for field, option, _ in self._constraints()}

    def _constraints(self) -> list[Constraint]:
        """Those that were given."""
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


class CompletionRequest(GenerationRequest):
    prompt: list[Any]
    max_tokens: int = 16
    add_special_tokens: bool | None = None
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)  # the number of alternatives
    return_token_ids: bool = False

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_as_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]])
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


def only_tools(names: list[str], tools: list[Json]) -> list[Json]:
    allowed = set(names)
    return [tool for tool in tools if tool["function"]["name"] in allowed]


class _ChatFields(RequestModel):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[ToolJson] | None = Field(None, max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: (
        Annotated[
            str | NamedToolChoice | AllowedToolsChoice,
            ByType({"function": NamedToolChoice, "allowed_tools": AllowedToolsChoice}, string=True),
        ]
        | None
    ) = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    verbosity: str | None = None
    documents: Annotated[list[Json], FAIL_FAST] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def chat(self) -> list[Json]:
        return self.reasoning.applied_to([message.to_message() for message in self.messages])

    def chat_options(self) -> ChatOptions:
        variables = effort_variables(self.reasoning_effort) | self.reasoning.variables()
        variables |= self.thinking.variables() if self.thinking else {}
        variables |= given(enable_thinking=self.enable_thinking, verbosity=self.verbosity)
        variables |= self.chat_template_kwargs or {}
        variables |= {"documents": self.documents} if self.documents else {}
        tools, choice = self.tools, cast(str | Json | None, self.tool_choice)
        if isinstance(self.tool_choice, AllowedToolsChoice):
            allowed = self.tool_choice.allowed_tools
            tools, choice = (
                only_tools([tool.function.name for tool in allowed.tools], tools or []),
                allowed.mode,
            )
        elif isinstance(self.tool_choice, NamedToolChoice):
            choice = self.tool_choice.model_dump()
        return {
            "tools": tools,
            "tool_choice": choice,
            "chat_template_kwargs": variables or None,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }


class ChatCompletionRequest(GenerationRequest, _ChatFields):
    no_effect: ClassVar = (GenerationRequest.no_effect - {"verbosity"}) | {"store"}
    # A chat's template adds its special tokens.
    unsupported_defaults: ClassVar = GenerationRequest.unsupported_defaults | unsupported(
        "add_special_tokens", False
    )
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None

    def options(self) -> Options:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return cast(Options, {**super().options(), **self.chat_options(), "max_tokens": limit})

    def prompts(self) -> list[Prompt]:
        return [self.chat()]


class TokenizeRequest(_ChatFields):
    """The body of vLLM's /tokenize."""

    no_effect: ClassVar = {"mm_processor_kwargs", "media_io_kwargs"}
    unsupported_defaults: ClassVar = unsupported("chat_template") | unsupported("return_token_strs", False)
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
        """Clients send add_generation_prompt with a text too, where it means nothing."""
        return super().chat_options() if self.messages else {"tools": self.tools}


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: Annotated[list[int], FAIL_FAST]
