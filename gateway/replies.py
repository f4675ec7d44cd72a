"""OpenAI's response bodies."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvbaton.client.messages import Choice, Completion, Event, ToolCall
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway import logprobs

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


def totals(ends: Sequence[Completion | Event]) -> Json:
    """The usage of all of a request's prompts; and if it has only one, where its time went."""
    counts = [(u.prompt_tokens, u.completion_tokens, u.cached_tokens) for end in ends if (u := end.usage)]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    usage = usage_of(prompt, completion) | {"prompt_tokens_details": {"cached_tokens": cached}}
    timings = ends[0].timings if len(ends) == 1 else None
    phases = (
        {"timings": {f"{phase}_ms": round(1000 * s, 2) for phase, s in timings.items()}} if timings else {}
    )
    return {"usage": usage, **phases}


class CompletionReply:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, logprobs: bool) -> None:
        self._head, self._logprobs = {"id": request_id, "created": int(time.time()), "model": model}, logprobs
        self._offsets: Counter[int] = Counter()

    def whole(self, choices: list[Choice], totals: Json) -> Json:
        listed = [self._choice(i, c, self._part(c, whole=True)) for i, c in enumerate(choices)]
        return {**self._head, "object": self.whole_object, "choices": listed, **totals}

    def opening_chunks(self, choices: int) -> list[Json]:
        return []

    def chunk(self, index: int, event: Event) -> Json:
        choice = self._choice(index, event, self._part(event, whole=False))
        return {**self._head, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, totals: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], **totals}

    def _choice(self, index: int, made: Choice | Event, part: Json) -> Json:
        reported = self._report(index, made) if self._logprobs else None
        return {"index": index, **part, "logprobs": reported, "finish_reason": made.finish_reason}

    def _part(self, made: Choice | Event, whole: bool) -> Json:
        return {"text": made.echo.text + made.text if made.echo else made.text}

    def _report(self, index: int, made: Choice | Event) -> Json:
        tokens, offset = [*(made.echo.tokens if made.echo else ()), *made.tokens], self._offsets[index]
        self._offsets[index] += sum(map(logprobs.characters, tokens))
        return logprobs.for_completion(tokens, offset)


class ChatReply(CompletionReply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self, choices: int) -> list[Json]:
        """In the order of the choices, which the openai package's stream helper relies on."""
        part = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            {**self._head, "object": self.chunk_object, "choices": [{"index": i, **part}]}
            for i in range(choices)
        ]

    def _part(self, made: Choice | Event, whole: bool) -> Json:
        message: Json = {"content": made.text}
        if made.reasoning:
            message["reasoning_content"] = made.reasoning
        if made.tool_calls:
            message |= {
                "content": made.text or None,
                "tool_calls": [_call(c, whole) for c in made.tool_calls],
            }
        return {"message": {"role": "assistant", **message, "refusal": None}} if whole else {"delta": message}

    def _report(self, index: int, made: Choice | Event) -> Json:
        return logprobs.for_chat(made.tokens)


def _call(call: ToolCall, whole: bool) -> Json:
    if not call.id:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    begun = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return begun if whole else {"index": call.index, **begun}
