"""The objects that OpenAI's request bodies are made of."""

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
from kvbaton.common.errors import KvbatonError, excerpt, first_problem

Json = dict[str, Any]
ANY_OBJECT = {"type": "object"}


class Object(BaseModel):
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


class StreamOptions(Object):
    unsupported = {"include_obfuscation": (False,)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    schema_: Json = Field(ANY_OBJECT, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # every schema is enforced


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> Json | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise KvbatonError(
                "response_format has json_schema if, and only if, that is its type.", param="response_format"
            )
        return (
            self.json_schema.schema_
            if self.json_schema
            else ANY_OBJECT
            if self.type == "json_object"
            else None
        )


class StructuredOutputs(Object):
    """vLLM's."""

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)


class Function(Object):
    name: str
    arguments: str = ""
    parsed_arguments: Any = Field(None, exclude=True)


class Call(Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function
    index: int = Field(0, exclude=True)


class NamedTool(Object):
    type: Literal["function"]
    function: Function


class Message(Object):
    unsupported = {"annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str = ""
    tool_calls: list[Call] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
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
