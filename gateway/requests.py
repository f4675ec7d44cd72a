"""OpenAI's request bodies. Only shapes are checked here; the router judges the values."""

from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from kvbaton.client.messages import Options, Prompt
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, excerpt, first_problem

_TokenKey = Annotated[int, Field(strict=False)]  # a JSON key is a string
_FAST = Field(fail_fast=True)  # or a million bad items make a million errors, while every stream waits


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    # What is not supported, with the values that ask for nothing. Clients send those by default.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_is_omitted(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > limits.MAX_FIELDS:
            raise ValueError(f"an object may have at most {limits.MAX_FIELDS} fields")

        def omitted(name: str, value: object) -> bool:
            neutral = cls.unsupported.get(name, ())
            return value is None or any(
                value == n and isinstance(value, bool) == isinstance(n, bool) for n in neutral
            )

        return {name: value for name, value in given.items() if not omitted(name, value)}


class StreamOptions(_Object):
    unsupported = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
    include_usage: bool = False


class Body(_Object):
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
    # Labels for the caller's own records. They have no effect on an answer at OpenAI either.
    user: str | None = None
    metadata: Annotated[dict[str, str], _FAST] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        # Parsing holds up every stream for as long as there are values, and punctuation bounds those.
        for marks, most in limits.MAX_PUNCTUATION.items():
            if sum(map(body.count, marks.encode())) > most:
                raise KvbatonError(
                    f"The body has more than {most:,} of the characters {marks} in it. Send less."
                )
        try:
            given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise KvbatonError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise KvbatonError("The body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            field, problem = first_problem(error)
            if error.errors()[0]["type"] == "extra_forbidden":
                raise KvbatonError(
                    f"{excerpt(field)} is not supported. Leave it out.", param=field[:80]
                ) from None
            raise KvbatonError(f"{field[:80]}: {problem}.", param=field[:80]) from None

    def options(self) -> Options:
        return cast(Options, self.model_dump(include=set(Options.__annotations__), exclude_none=True))

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class CompletionBody(Body):
    unsupported = {
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (False,),
        "suffix": ("",),
    }
    prompt: list[Any]
    max_tokens: int = 16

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

    def prompts(self) -> list[Prompt]:
        return self.prompt


class Message(_Object):
    unsupported = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""
    name: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(
                    f'a part of type {excerpt(kind)} is not supported, only {{"type": "text", "text": ...}}'
                )
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class ChatBody(Body):
    unsupported = {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),  # with no tools, both mean a plain answer
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None

    def options(self) -> Options:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options() | {"max_tokens": limit}

    def prompts(self) -> list[Prompt]:
        return [[message.model_dump() for message in self.messages]]
