"""The objects that are nested in the bodies of OpenAI's chat and completions requests."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol.base import Json, RequestModel, unsupported
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType

ANY_OBJECT = {"type": "object"}
CACHE_HINTS = {"cache_control", "prompt_cache_breakpoint"}  # every prefix is cached anyway


class StreamOptions(RequestModel):
    no_effect: ClassVar = {"include_obfuscation"}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(RequestModel):
    # A schema in the wrong place must not be ignored.
    unsupported_defaults: ClassVar = dict.fromkeys(["type", "properties", "json_schema"], ())
    schema_: Json = Field(ANY_OBJECT, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # every schema is enforced


class ResponseFormat(RequestModel):
    unsupported_defaults: ClassVar = {"schema": ()}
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


class StructuredOutputs(RequestModel):
    """vLLM's `structured_outputs` field."""

    no_effect: ClassVar = {"disable_any_whitespace"}  # whitespace is always fixed
    unsupported_defaults: ClassVar = dict.fromkeys(
        ["grammar", "structural_tag", "whitespace_pattern"], ()
    ) | {"disable_additional_properties": (False,)}
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)


class FunctionCall(RequestModel):
    no_effect: ClassVar = {"parsed_arguments"}  # the openai package's helpers send back what they added
    name: str
    arguments: str = ""

    @field_validator("arguments", mode="before", json_schema_input_type=str | Json)
    @classmethod
    def _as_text(cls, arguments: Any) -> Any:
        return json.dumps(arguments) if isinstance(arguments, dict) else arguments


class ToolCall(RequestModel):
    no_effect: ClassVar = {"provider_specific_fields", *CACHE_HINTS}
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = Field(0, exclude=True)


class NamedToolChoice(RequestModel):
    type: Literal["function"]
    function: FunctionCall


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedToolChoice], FAIL_FAST]


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools = AllowedTools(mode="auto", tools=[])


class Function(RequestModel):
    no_effect: ClassVar = {"defer_loading", *CACHE_HINTS}
    unsupported_defaults: ClassVar = unsupported("input_schema")
    name: str
    description: Any = None
    parameters: Any = Field(None, description="A JSON schema.")
    strict: bool = Field(False, description="With true, the arguments of every call fit the schema.")


class Tool(RequestModel):
    no_effect: ClassVar = CACHE_HINTS
    # These belong in the function.
    unsupported_defaults: ClassVar = unsupported("parameters input_schema") | unsupported("strict", False)
    type: Literal["function"]
    function: Function


def _check_tool(tool: Any, info: ValidationInfo) -> Any:
    """A tool is passed on as it was given, since its fields and their order appear in the prompt.

    Only `strict` and `parameters` beside the function are dropped, if they repeat the function's own.
    """
    if isinstance(tool, dict) and isinstance(function := tool.get("function"), dict):
        repeated = [
            key for key in ("strict", "parameters") if key in function and function[key] == tool.get(key)
        ]
        tool = {key: value for key, value in tool.items() if key not in repeated}
    Tool.model_validate(tool, context=info.context)
    return tool


ToolJson = Annotated[Json, BeforeValidator(_check_tool, json_schema_input_type=Tool)]


class TextPart(RequestModel):
    no_effect: ClassVar = {
        "annotations",
        "logprobs",
        "citations",
        "parsed",
        "parsed_output",
        "refusal",
        *CACHE_HINTS,
    }
    type: Literal["text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_as_text(cls, part: Any) -> Any:
        is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return part | {"text": part.get("refusal")} if is_refusal else part


_Part = Annotated[
    TextPart | str,
    ByType(dict.fromkeys(["text", "input_text", "output_text", "refusal"], TextPart), string=True),
]


def _as_list(content: Any) -> Any:
    return [content] if isinstance(content, str) else content


# A string, or a list of parts that hold text.
Content = Annotated[
    list[_Part], FAIL_FAST, BeforeValidator(_as_list, json_schema_input_type=str | list[TextPart | str])
]


def text_of(content: Content) -> str:
    return "\n".join(part if isinstance(part, str) else part.text for part in content)


class ChatMessage(RequestModel):
    no_effect: ClassVar = {"id", "annotations", "parsed", "provider_specific_fields", *CACHE_HINTS}
    unsupported_defaults: ClassVar = (
        unsupported("audio function_call")
        | unsupported("tools images", [])
        | unsupported("prefix partial", False)
    )
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field([])
    refusal: str = ""
    name: str = ""
    tool_calls: list[ToolCall] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's newer name

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def to_message(self) -> Json:
        return self.model_dump(include={"role", "name", "tool_calls", "tool_call_id"}) | {
            "content": text_of(self.content) or self.refusal,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
