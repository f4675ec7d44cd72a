"""Builds OpenAI's response bodies and streaming chunks from the client's results."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvbaton.client.messages import Choice, Completion, Event, ToolCall
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.protocol import logprobs

Json = dict[str, Any]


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


def usage_and_timings(results: Sequence[Completion | Event]) -> Json:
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
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, logprobs: bool) -> None:
        self._common_fields = {"id": request_id, "created": int(time.time()), "model": model}
        self._wants_logprobs = logprobs
        self._text_offsets: Counter[int] = Counter()

    def full_response(self, choices: list[Choice], usage: Json) -> Json:
        listed = [self._choice(i, c, self._content(c, streaming=False)) for i, c in enumerate(choices)]
        return {**self._common_fields, "object": self.response_object, "choices": listed, **usage}

    def role_chunks(self, choices: int) -> list[Json]:
        return []

    def chunk(self, index: int, event: Event) -> Json:
        choice = self._choice(index, event, self._content(event, streaming=True))
        return {**self._common_fields, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, usage: Json) -> Json:
        return {**self._common_fields, "object": self.chunk_object, "choices": [], **usage}

    def _choice(self, index: int, output: Choice | Event, content: Json) -> Json:
        formatted = self._format_logprobs(index, output) if self._wants_logprobs else None
        return {"index": index, **content, "logprobs": formatted, "finish_reason": output.finish_reason}

    def _content(self, output: Choice | Event, streaming: bool) -> Json:
        return {"text": output.echo.text + output.text if output.echo else output.text}

    def _format_logprobs(self, index: int, output: Choice | Event) -> Json:
        tokens = [*(output.echo.tokens if output.echo else ()), *output.tokens]
        offset = self._text_offsets[index]
        self._text_offsets[index] += sum(map(logprobs.num_characters, tokens))
        return logprobs.for_completion(tokens, offset)


class ChatFormatter(CompletionFormatter):
    id_prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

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

    def _format_logprobs(self, index: int, output: Choice | Event) -> Json:
        return logprobs.for_chat(output.tokens)


def _tool_call(call: ToolCall, streaming: bool) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    entry = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"index": call.index, **entry} if streaming else entry
