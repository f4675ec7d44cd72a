"""Builds a message, the events that stream it, and Anthropic's errors."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json

from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json, JsonView
from kvbaton.gateway.protocol.blocks import Block, BlockFormatter

_STOP_REASONS: dict[str, schemas.StopReason] = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: KvbatonError, status: int) -> schemas.AnthropicError:
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    detail = schemas.AnthropicErrorDetail(type=kind, message=error.message)
    # On this code, the anthropic package sends whole conversations instead of leaving them with the server.
    if error.param == "thread":
        detail["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": detail}


class MessagesFormatter(BlockFormatter):
    def __init__(self, message_id: str, model: str) -> None:
        super().__init__()
        self._header = schemas.MessageHeader(id=message_id, type="message", role="assistant", model=model)

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        """How much of the prompt was cached is known only at the end."""
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": {**self._header, **unfinished, "usage": usage}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def delta(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    async def finish(self) -> tuple[schemas.Message, list[Json]]:
        last = self.last_event
        assert last
        assert last.usage
        stop: schemas.MessageStop = {"stop_reason": "end_turn", "stop_sequence": None}
        if last.finish_reason in _STOP_REASONS:
            stop["stop_reason"] = _STOP_REASONS[last.finish_reason]
        elif last.stop_string:
            stop = {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        usage: schemas.MessageUsage = {
            "input_tokens": last.usage.prompt_tokens - last.usage.cached_tokens,
            "cache_read_input_tokens": last.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": last.usage.completion_tokens,
        }
        content = list(map(_content, self.blocks))
        message: schemas.Message = {**self._header, "content": content, **stop, "usage": usage}
        return message, [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]

    def failed(self, error: KvbatonError) -> list[JsonView]:
        return [error_body(error, error.code.http_status)]


def _content(block: Block) -> schemas.MessageContent:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """Of a call that was cut off, the arguments that are complete."""
    with suppress(ValueError):
        if isinstance(found := from_json(arguments, allow_inf_nan=False, allow_partial=True), dict):
            return found
    return {}
