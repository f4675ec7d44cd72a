"""Builds OpenAI's response bodies and streaming chunks from the client's results."""

import time
from collections.abc import Sequence

from pydantic_core import to_json

from kvbaton.client.messages import Choice, Event, ToolCall
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.protocol.base import Json
from kvbaton.gateway.protocol.logprobs import EncodedLogprobs, for_chat, for_completion


def error_body(error: KvbatonError) -> Json:
    kind = "server_error" if error.code.http_status >= 500 else "invalid_request_error"
    code = error.code.value
    if error.code is Code.RESOURCE_EXHAUSTED:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    elif error.code is Code.UNAUTHENTICATED:
        code = "invalid_api_key"
    elif error.code is Code.NOT_FOUND and error.param == "model":
        code = "model_not_found"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def usage_of(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def usage_and_timings(results: Sequence[Event]) -> Json:
    """The usage, summed over a request's prompts. Timings are included only if there is one prompt."""
    counts = [
        (u.prompt_tokens, u.completion_tokens, u.cached_tokens) for result in results if (u := result.usage)
    ]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    usage = usage_of(prompt, completion) | {"prompt_tokens_details": {"cached_tokens": cached}}
    timings = results[0].timings if len(results) == 1 else None
    phases = (
        {"timings": {f"{phase}_ms": round(1000 * s, 2) for phase, s in timings.items()}} if timings else {}
    )
    return {"usage": usage, **phases}


class CompletionFormatter:
    response_object, chunk_object = "text_completion", "text_completion"
    logprobs = staticmethod(for_completion)

    def __init__(self, request_id: str, model: str) -> None:
        self._common_fields = {"id": request_id, "created": int(time.time()), "model": model}

    def whole_choice(self, index: int, choice: Choice, logprobs: EncodedLogprobs | None) -> list[bytes]:
        return _with_logprobs(self._choice(index, choice, streaming=False), logprobs)

    def whole_response(self, choices: list[list[bytes]], usage: Json) -> list[bytes]:
        response = {**self._common_fields, "object": self.response_object, "choices": None, **usage}
        listed = [part for choice in choices for part in (b",", *choice)]
        return _with_value(response, "choices", [b"[", *listed[1:], b"]"])

    def role_chunks(self, choices: int) -> list[Json]:
        return []

    def chunk(self, index: int, event: Event, logprobs: EncodedLogprobs | None, usage: Json) -> list[bytes]:
        choices = [self._choice(index, event, streaming=True)]
        chunk = {**self._common_fields, "object": self.chunk_object, "choices": choices, **usage}
        return _with_logprobs(chunk, logprobs)

    def usage_chunk(self, usage: Json) -> Json:
        return {**self._common_fields, "object": self.chunk_object, "choices": [], **usage}

    def _choice(self, index: int, output: Choice | Event, streaming: bool) -> Json:
        content = self._content(output, streaming)
        return {"index": index, **content, "logprobs": None, "finish_reason": output.finish_reason}

    def _content(self, output: Choice | Event, streaming: bool) -> Json:
        return {"text": output.echo.text + output.text if output.echo else output.text}


class TokenIdsFormatter(CompletionFormatter):
    """For vLLM's `return_token_ids`. In a stream, only a choice's first chunk has the prompt's ids."""

    def __init__(self, request_id: str, model: str, prompts: Sequence[Sequence[int]], n: int) -> None:
        super().__init__(request_id, model)
        self._prompts, self._n, self._begun = prompts, n, set[int]()

    def _choice(self, index: int, output: Choice | Event, streaming: bool) -> Json:
        prompt = {} if index in self._begun else {"prompt_token_ids": self._prompts[index // self._n]}
        self._begun.add(index)
        return super()._choice(index, output, streaming) | {"token_ids": output.token_ids} | prompt


class ChatFormatter(CompletionFormatter):
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"
    logprobs = staticmethod(for_chat)

    def role_chunks(self, choices: int) -> list[Json]:
        """Each choice's first chunk, in order, which the openai package's stream helper relies on."""
        content = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            {**self._common_fields, "object": self.chunk_object, "choices": [{"index": i, **content}]}
            for i in range(choices)
        ]

    def _content(self, output: Choice | Event, streaming: bool) -> Json:
        message: Json = {"content": output.text}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message |= {
                "content": output.text or None,
                "tool_calls": [_tool_call(c, streaming) for c in output.tool_calls],
            }
        if streaming:
            return {"delta": message}
        return {"message": {"role": "assistant", **message, "refusal": None}}


def _with_logprobs(value: Json, logprobs: EncodedLogprobs | None) -> list[bytes]:
    return _with_value(value, "logprobs", logprobs.parts()) if logprobs else [to_json(value)]


def _with_value(value: Json, key: str, parts: list[bytes]) -> list[bytes]:
    """The JSON of `value`, in parts, with other JSON in place of that key's null.

    No text in a string can be mistaken for the key, because a quote in a string is escaped.
    """
    before, name, after = to_json(value).partition(b'"%b":null' % key.encode())
    return [before, name.removesuffix(b"null"), *parts, after]


def _tool_call(call: ToolCall, streaming: bool) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    entry = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"index": call.index, **entry} if streaming else entry
