"""OpenAI's response bodies."""

import time
from collections.abc import Sequence
from typing import Any

from kvbaton.client.messages import Choice, Completion, Event
from kvbaton.common.errors import Code, KvbatonError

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


def totals(ends: Sequence[Completion | Event]) -> Json:
    """The usage of all of a request's prompts; and if it has only one, where its time went."""
    counts = [(u.prompt_tokens, u.completion_tokens, u.cached_tokens) for end in ends if (u := end.usage)]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    timings = ends[0].timings if len(ends) == 1 else None
    phases = (
        {"timings": {f"{phase}_ms": round(1000 * s, 2) for phase, s in timings.items()}} if timings else {}
    )
    return {"usage": usage, **phases}


class CompletionReply:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str) -> None:
        self._head = {"id": request_id, "created": int(time.time()), "model": model}

    def whole(self, choices: list[Choice], totals: Json) -> Json:
        listed = [self._choice(i, self._text(c.text), c.finish_reason) for i, c in enumerate(choices)]
        return {**self._head, "object": self.whole_object, "choices": listed, **totals}

    def chunk(self, index: int, event: Event) -> Json:
        choice = self._choice(index, self._more_text(event), event.finish_reason)
        return {**self._head, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, totals: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], **totals}

    def _choice(self, index: int, text: Json, finish_reason: str | None) -> Json:
        return {"index": index, **text, "logprobs": None, "finish_reason": finish_reason}

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _more_text(self, event: Event) -> Json:
        return {"text": event.text}


class ChatReply(CompletionReply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _more_text(self, event: Event) -> Json:
        return {
            "delta": {"content": event.text} if event.offset else {"role": "assistant", "content": event.text}
        }
