"""The body of POST /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import Field, field_validator, model_validator
from pydantic_core import to_json

from kvbaton.client.messages import ChatOptions, Options
from kvbaton.common import limits
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json, RequestModel, unsupported
from kvbaton.gateway.protocol.objects import ANY_OBJECT, CACHE_HINTS, JsonSchema
from kvbaton.gateway.protocol.reasoning import ReasoningOptions, given
from kvbaton.gateway.protocol.requests import Constraint, GenerationRequest, only_tools
from kvbaton.gateway.protocol.responses_api.items import InputItem
from kvbaton.gateway.protocol.unions import FAIL_FAST, ByType


class FunctionTool(RequestModel):
    no_effect: ClassVar = {"defer_loading", "output_schema", *CACHE_HINTS}
    unsupported_defaults: ClassVar = (
        unsupported("function input_schema")
        | unsupported("allowed_callers", ["direct"])
        | unsupported("async", False)
    )
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_a_repeated_function(cls, tool: Any) -> Any:
        """Some clients send a chat's form of the tool too."""
        function = tool.get("function") if isinstance(tool, dict) else None
        is_repeated = isinstance(function, dict) and function.items() <= tool.items()
        return tool | {"function": None} if is_repeated else tool

    def to_chat_tool(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


class FunctionChoice(RequestModel):
    type: Literal["function"]
    name: str


class AllowedFunctions(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionChoice], FAIL_FAST]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    @model_validator(mode="after")
    def _has_the_schemas_type(self) -> Self:
        if "schema_" in self.model_fields_set and self.type != "json_schema":
            raise ValueError('a schema needs "type": "json_schema"')
        return self


class TextOptions(RequestModel):
    verbosity: str | None = None
    format: TextFormat = TextFormat()


class Compaction(RequestModel):
    type: Literal["compaction"]
    compact_threshold: int | None = None  # in tokens; the default is the model's context


class ResponsesRequest(GenerationRequest):
    no_effect: ClassVar = (GenerationRequest.no_effect - {"metadata"}) | {
        "access_programs",
        "image",
        "max_tool_calls",  # it counts only calls of hosted tools
        "storage_routing",
    }
    unsupported_defaults: ClassVar = (
        GenerationRequest.unsupported_defaults
        | unsupported("conversation background_options previous_input_messages")
        | unsupported("background enable_response_messages", False)
    )
    n: Literal[1] = 1
    input: list[InputItem] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["disabled", "auto"] = "disabled"  # auto is refused if the prompt is too long
    metadata: Json = Field({})
    include: Annotated[list[str], FAIL_FAST] = Field([])
    max_output_tokens: int | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    enable_thinking: bool | None = None
    context_management: Annotated[list[Compaction], FAIL_FAST] = Field([])
    tools: list[Annotated[FunctionTool, ByType({"function": FunctionTool})]] = Field(
        [], max_length=limits.MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        str | FunctionChoice | AllowedFunctions,
        ByType({"function": FunctionChoice, "allowed_tools": AllowedFunctions}, string=True),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        def typed(item: Any) -> Any:
            is_reference = isinstance(item, dict) and item.keys() <= {"id", "type"} and not item.get("type")
            return item | {"type": "item_reference"} if is_reference else item

        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return list(map(typed, given)) if isinstance(given, list) else given

    @field_validator("metadata")
    @classmethod
    def _is_small(cls, metadata: Json) -> Json:
        if len(to_json(metadata)) > limits.MAX_METADATA_BYTES:
            raise ValueError(f"may have at most {limits.MAX_METADATA_BYTES >> 10} KiB")
        return metadata

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("logprobs are not supported here, only by /v1/chat/completions")
        return include

    def chat(self, history: list[Json]) -> list[Json]:
        """The instructions join the conversation's own system messages, as templates take only one."""
        count = next(
            (i for i, m in enumerate(history) if m["role"] not in ("system", "developer")), len(history)
        )
        system = "\n\n".join(filter(None, [self.instructions, *(m["content"] for m in history[:count])]))
        return [{"role": "system", "content": system}] * bool(system) + self.reasoning.applied_to(
            history[count:]
        )

    def token_trigger(self) -> int | None:
        return min(filter(None, (edit.compact_threshold for edit in self.context_management)), default=None)

    def options(self) -> Options:
        limit = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        return cast(Options, {**super().options(), **self.chat_options(), "max_tokens": limit})

    def chat_options(self) -> ChatOptions:
        tools, choice = [tool.to_chat_tool() for tool in self.tools], cast(str | Json, self.tool_choice)
        if isinstance(self.tool_choice, AllowedFunctions):
            tools = only_tools([tool.name for tool in self.tool_choice.tools], tools)
            choice = self.tool_choice.mode
        elif isinstance(self.tool_choice, FunctionChoice):
            choice = {"function": {"name": self.tool_choice.name}}
        variables = self.reasoning.variables()
        variables |= given(enable_thinking=self.enable_thinking, verbosity=self.text.verbosity)
        return {
            "tools": tools,
            "tool_choice": choice,
            "chat_template_kwargs": variables | self.chat_template_kwargs or None,
        }

    def http_params(self) -> dict[str, str]:
        return super().http_params() | {
            "max_tokens": "max_output_tokens",
            "messages": "input",
            "prompt": "truncation" if self.truncation == "auto" else "input",
        }

    def settings(self) -> schemas.ResponseSettings:
        settings = self.model_dump(include=set(schemas.ResponseSettings.__annotations__) - {"text"})
        format = self.text.format
        shown = None if format.type == "json_schema" else {"type"}
        settings["text"] = {"format": format.model_dump(by_alias=True, include=shown)}
        return cast(schemas.ResponseSettings, settings)

    def _constraints(self) -> list[Constraint]:
        format = self.text.format
        schema = {"json_schema": format.schema_, "json_object": ANY_OBJECT}.get(format.type)
        return super()._constraints() + [("text.format", "json_schema", schema)] * (schema is not None)
