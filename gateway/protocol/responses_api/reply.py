"""Builds a response, and the events that stream it."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json, JsonView
from kvbaton.gateway.protocol.blocks import Block, BlockFormatter
from kvbaton.gateway.protocol.responses import error_body

Save = Callable[[schemas.Response], Awaitable[bool]]  # returns whether the response was stored

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_INDEX_DIGITS = 6


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2][:-_INDEX_DIGITS]}"


class ResponsesFormatter(BlockFormatter):
    def __init__(
        self, response_id: str, model: str, settings: schemas.ResponseSettings, save: Save | None
    ) -> None:
        super().__init__()
        self._id, self._save, self._numbers = response_id, save, itertools.count()
        self._response: schemas.StartedResponse = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **settings,
            "store": save is not None,
        }

    def start(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def opened(self, block: Block) -> Iterator[Json]:
        item = {**self._item(block), "status": "in_progress"}
        if not block.call:
            item["content"] = []
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._block_event("content_part.added", block, part=_part(block))

    def delta(self, block: Block, text: str) -> Json:
        return self._text_event("delta", block, delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.call:
            yield self._text_event("done", block, name=block.call.name, arguments=block.text)
        else:
            yield self._text_event("done", block, text=block.text)
            yield self._block_event("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    async def finish(self) -> tuple[schemas.Response, list[Json]]:
        usage = self.last_event and self.last_event.usage
        assert usage
        response: schemas.Response = {
            **self._response,
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "completed_at": int(time.time()),
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        response["store"] = bool(self._save and await self._save(response))
        return response, [self._event(response["status"], response=response)]

    def failed(self, error: KvbatonError) -> list[JsonView]:
        body = error_body(error)["error"]
        code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error.code.http_status, "server_error")
        response = self._response.copy()
        response.update(
            {"status": "failed", "store": False, "error": {"code": code, "message": error.message}}
        )
        failed = self._event("failed", response=response)
        # The openai package raises on an event with the field `error`.
        return [failed, {**body, "type": "error", "sequence_number": next(self._numbers), "error": body}]

    @property
    def _is_cut(self) -> bool:
        return self.last_event is not None and self.last_event.finish_reason == "length"

    def _item_id(self, block: Block) -> str:
        """It contains the response's id, so that an item_reference can be looked up."""
        return f"{_ID_PREFIXES[block.kind]}_{self._id.removeprefix('resp_')}{block.index:0{_INDEX_DIGITS}x}"

    def _item(self, block: Block) -> schemas.OutputItem:
        is_cut = self._is_cut and block is self.blocks[-1]
        item = schemas.ItemHeader(id=self._item_id(block), status="incomplete" if is_cut else "completed")
        if call := block.call:
            return {
                **item,
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_reasoning_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_text_part(block)]}

    def _text_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._block_event(f"{_EVENT_NAMES[block.kind]}.{name}", block, **fields)

    def _block_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        fields |= {} if block.call else {"content_index": 0}
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> JsonView:
    return _reasoning_part(block) if block.kind == "reasoning" else _text_part(block)


def _reasoning_part(block: Block) -> schemas.ReasoningText:
    return {"type": "reasoning_text", "text": block.text}


def _text_part(block: Block) -> schemas.OutputText:
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
