"""The base class of all request bodies, and the objects that are nested in them."""

from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, excerpt, first_validation_error

Json = dict[str, Any]
ANY_OBJECT = {"type": "object"}


class OpenAIBaseModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    # Unsupported fields, with the no-op values that are accepted anyway because clients send them by default.
    unsupported_defaults: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > limits.MAX_FIELDS:
            raise ValueError(f"an object may have at most {limits.MAX_FIELDS} fields")

        def omitted(name: str, value: object) -> bool:
            no_op_values = cls.unsupported_defaults.get(name, ())
            return value is None or any(
                value == n and isinstance(value, bool) == isinstance(n, bool) for n in no_op_values
            )

        return {name: value for name, value in given.items() if not omitted(name, value)}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        # Parsing blocks the event loop, for longer the more values there are. Punctuation bounds their count.
        for characters, limit in limits.MAX_PUNCTUATION.items():
            if sum(map(body.count, characters.encode())) > limit:
                raise KvbatonError(
                    f"The body has more than {limit:,} of the characters {characters} in it. Send less."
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
            field, problem = first_validation_error(error)
            if error.errors()[0]["type"] == "extra_forbidden":
                raise KvbatonError(
                    f"{excerpt(field)} is not supported. Leave it out.", param=field[:80]
                ) from None
            raise KvbatonError(f"{field[:80]}: {problem}.", param=field[:80]) from None


class StreamOptions(OpenAIBaseModel):
    unsupported_defaults = {"include_obfuscation": (False,)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(OpenAIBaseModel):
    schema_: Json = Field(ANY_OBJECT, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # every schema is enforced


class ResponseFormat(OpenAIBaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def to_schema(self) -> Json | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise KvbatonError(
                "response_format has json_schema if, and only if, that is its type.", param="response_format"
            )
        if self.json_schema:
            return self.json_schema.schema_
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(OpenAIBaseModel):
    """vLLM's `structured_outputs` field."""

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)


class FunctionCall(OpenAIBaseModel):
    name: str
    arguments: str = ""
    parsed_arguments: Any = Field(None, exclude=True)


class ToolCall(OpenAIBaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = Field(0, exclude=True)


class NamedToolChoice(OpenAIBaseModel):
    type: Literal["function"]
    function: FunctionCall


class ChatMessage(OpenAIBaseModel):
    unsupported_defaults = {"annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str = ""
    tool_calls: list[ToolCall] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_call_id: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    parsed: Any = Field(None, exclude=True)  # the openai package's helpers send back what they added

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
