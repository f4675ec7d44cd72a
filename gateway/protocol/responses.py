"""Builds OpenAI's response bodies and streaming chunks from the client's results."""

import time
from collections.abc import Callable, Sequence

from pydantic_core import to_json

from kvbaton.client.messages import Choice, Event, ToolCall
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json, JsonView
from kvbaton.gateway.protocol.logprobs import EncodedLogprobs, for_chat, for_completion
from kvbaton.gateway.protocol.schemas import Call


def error_body(error: KvbatonError) -> schemas.Error:
    kind = "server_error" if error.code.http_status >= 500 else "invalid_request_error"
    code = error.code.value
    if error.code is Code.RESOURCE_EXHAUSTED:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    elif error.code is Code.UNAUTHENTICATED:
        code = "invalid_api_key"
    elif error.code is Code.NOT_FOUND and error.param == "model":
        code = "model_not_found"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def usage_of(prompt: int, completion: int) -> schemas.Usage:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def usage_and_timings(results: Sequence[Event]) -> schemas.Totals:
    """The usage, summed over a request's prompts. Timings are included only if there is one prompt."""
    counts = [
        (u.prompt_tokens, u.completion_tokens, u.cached_tokens) for result in results if (u := result.usage)
    ]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    totals = schemas.Totals(usage=usage_of(prompt, completion))
    totals["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
    if len(results) == 1 and (timings := results[0].timings):
        totals["timings"] = {f"{phase}_ms": round(1000 * s, 2) for phase, s in timings.items()}
    return totals


class CompletionFormatter:
    chunk_object = "text_completion"
    logprobs = staticmethod(for_completion)

    def __init__(self, request_id: str, model: str) -> None:
        self._header = schemas.CompletionHeader(id=request_id, created=int(time.time()), model=model)

    def whole_choice(self, index: int, choice: Choice, logprobs: EncodedLogprobs | None) -> list[bytes]:
        return _with_logprobs(self._text_choice(index, choice), logprobs)

    def whole_response(self, choices: list[list[bytes]], totals: schemas.Totals) -> list[bytes]:
        listed = [part for choice in choices for part in (b",", *choice)]
        return _with_value(self._without_choices(totals), b'"choices":', b"[]", [b"[", *listed[1:], b"]"])

    def role_chunks(self, choices: int) -> list[Json]:
        return []

    def chunk(self, index: int, event: Event, logprobs: EncodedLogprobs | None, usage: Json) -> list[bytes]:
        choices = [self._streamed_choice(index, event)]
        chunk = {**self._header, "object": self.chunk_object, "choices": choices, **usage}
        return _with_logprobs(chunk, logprobs)

    def usage_chunk(self, totals: schemas.Totals) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], **totals}

    def _without_choices(self, totals: schemas.Totals) -> schemas.Completion | schemas.ChatCompletion:
        return {**self._header, "object": "text_completion", "choices": [], **totals}

    def _streamed_choice(self, index: int, event: Event) -> JsonView:
        return self._text_choice(index, event)

    def _text_choice(self, index: int, output: Choice | Event) -> schemas.TextChoice:
        text = output.echo.text + output.text if output.echo else output.text
        return {"index": index, "text": text, "logprobs": None, "finish_reason": output.finish_reason}


class TokenIdsFormatter(CompletionFormatter):
    """For vLLM's `return_token_ids`. In a stream, only a choice's first chunk has the prompt's ids."""

    def __init__(self, request_id: str, model: str, prompts: Sequence[list[int]], n: int) -> None:
        super().__init__(request_id, model)
        self._prompts, self._n, self._begun = prompts, n, set[int]()

    def _text_choice(self, index: int, output: Choice | Event) -> schemas.TextChoice:
        choice = super()._text_choice(index, output)
        choice["token_ids"] = output.token_ids
        if index not in self._begun:
            self._begun.add(index)
            choice["prompt_token_ids"] = self._prompts[index // self._n]
        return choice


class ChatFormatter(CompletionFormatter):
    chunk_object = "chat.completion.chunk"
    logprobs = staticmethod(for_chat)

    def whole_choice(self, index: int, choice: Choice, logprobs: EncodedLogprobs | None) -> list[bytes]:
        message: schemas.AssistantMessage = {
            "role": "assistant",
            **_content(choice, _whole_call),
            "refusal": None,
        }
        whole = schemas.ChatChoice(
            index=index, message=message, logprobs=None, finish_reason=choice.finish_reason
        )
        return _with_logprobs(whole, logprobs)

    def role_chunks(self, choices: int) -> list[Json]:
        """Each choice's first chunk, in order, which the openai package's stream helper relies on."""
        content = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            {**self._header, "object": self.chunk_object, "choices": [{"index": i, **content}]}
            for i in range(choices)
        ]

    def _without_choices(self, totals: schemas.Totals) -> schemas.ChatCompletion:
        return {**self._header, "object": "chat.completion", "choices": [], **totals}

    def _streamed_choice(self, index: int, event: Event) -> JsonView:
        delta = _content(event, _streamed_call)
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": event.finish_reason}


def _content(output: Choice | Event, call: Callable[[ToolCall], Call]) -> schemas.AssistantContent[Call]:
    content: schemas.AssistantContent[Call] = {"content": output.text}
    if output.reasoning:
        content["reasoning_content"] = output.reasoning
    if output.tool_calls:
        content["content"], content["tool_calls"] = output.text or None, list(map(call, output.tool_calls))
    return content


def _whole_call(call: ToolCall) -> schemas.AssistantToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _streamed_call(call: ToolCall) -> Json:
    """Only a call's first part has its id and name."""
    if call.id:
        return {"index": call.index, **_whole_call(call)}
    return {"index": call.index, "function": {"arguments": call.arguments}}


def _with_logprobs(value: JsonView, logprobs: EncodedLogprobs | None) -> list[bytes]:
    return _with_value(value, b'"logprobs":', b"null", logprobs.parts()) if logprobs else [to_json(value)]


def _with_value(value: JsonView, key: bytes, empty: bytes, parts: list[bytes]) -> list[bytes]:
    """The JSON of `value`, in parts, with other JSON in place of that key's `empty` value.

    No text in a string can be mistaken for the key, because a quote in a string is escaped.
    """
    before, _, after = to_json(value).partition(key + empty)
    return [before, key, *parts, after]
