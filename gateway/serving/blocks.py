"""Writes the reply to a Responses or Messages request, which has one prompt and one choice."""

from collections.abc import Iterable

from pydantic_core import to_json
from starlette.types import Send

from kvbaton.client.messages import Event
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol.base import JsonView
from kvbaton.gateway.protocol.blocks import BlockFormatter
from kvbaton.gateway.serving.generation import Generation, GenerationResponse, Stream, write_part


class BlockResponse(GenerationResponse):
    def __init__(self, generation: Generation, formatter: BlockFormatter) -> None:
        super().__init__(generation)
        self._formatter = formatter

    async def _send_events(self, streams: list[Stream], send: Send) -> bytes:
        ((first, messages),) = streams
        await write_part(send, _encode(self._formatter.start(first.prompt_tokens)))
        async for message in messages:
            if events := _encode(self._formatter.add(Event.of(message, first))):
                await write_part(send, events)
        return _encode((await self._formatter.finish())[1])

    def _error_events(self, error: KvbatonError) -> bytes:
        return _encode(self._formatter.failed(error))

    async def _build_whole(self, streams: list[Stream]) -> list[bytes]:
        ((first, messages),) = streams
        async for message in messages:
            list(self._formatter.add(Event.of(message, first)))
        return [to_json((await self._formatter.finish())[0])]


def _encode(events: Iterable[JsonView]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event)) for event in events)
