"""Keeps the replies of /v1/responses in Redis, for retrieval and for the conversation's next request."""

from contextlib import suppress
from typing import Literal

from pydantic_core import from_json, to_json

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.store import RedisStore
from kvbaton.gateway.protocol.base import Json
from kvbaton.gateway.protocol.responses_api.items import Item, ItemReference, extended, output_item
from kvbaton.gateway.protocol.responses_api.reply import Save, response_id_of
from kvbaton.gateway.protocol.responses_api.request import ResponsesRequest


class StoredResponses:
    """One tenant's. Create it for each request: it limits the bytes that the request reads."""

    def __init__(self, store: RedisStore | None, tenant: str, ttl: int) -> None:
        self._store, self._tenant, self._ttl = store, tenant, ttl
        self._bytes_read = 0

    async def response(self, response_id: str, param: str = "response_id") -> bytes:
        return await self._read(response_id, "response", param)

    async def delete(self, response_id: str) -> None:
        if not (self._store and await self._store.delete_response(self._key(response_id))):
            raise self._not_found(response_id, "response_id")

    async def history(self, body: ResponsesRequest) -> list[Json]:
        """The conversation up to the end of this request's input, as chat messages without instructions."""
        earlier, outputs, items = [], dict[str, Json](), list[Item]()
        if body.previous_response_id:
            earlier = from_json(
                await self._read(body.previous_response_id, "messages", "previous_response_id")
            )
        for item in body.input:
            if isinstance(item, ItemReference):
                if item.id not in outputs:
                    response = from_json(await self.response(response_id_of(item.id), "input"))
                    outputs |= {each["id"]: each for each in response["output"]}
                if item.id not in outputs:
                    raise KvbatonError(f"No item has the id {excerpt(item.id)}.", Code.NOT_FOUND, "input")
                self._count(len(to_json(outputs[item.id])), "input")
                item = output_item(outputs[item.id])
            items.append(item)
        return extended(earlier, items)

    def saver(self, history: list[Json]) -> Save | None:
        """Each record has the whole conversation, so it does not depend on those that expire before it."""
        if not (store := self._store):
            return None

        async def save(response: Json) -> bool:
            messages = extended(history, map(output_item, response["output"]))
            parts = {"response": to_json(response), "messages": to_json(messages)}
            with suppress(KvbatonError):
                if sum(map(len, parts.values())) <= limits.MAX_STORED_RESPONSE_BYTES:
                    await store.write_response(self._key(response["id"]), parts, self._ttl)
                    return True
            return False

        return save

    async def _read(self, response_id: str, part: Literal["response", "messages"], param: str) -> bytes:
        if not (found := self._store and await self._store.read_response(self._key(response_id), part)):
            raise self._not_found(response_id, param)
        self._count(len(found), param)
        return found

    def _count(self, size: int, param: str) -> None:
        self._bytes_read += size
        if self._bytes_read > limits.MAX_MESSAGE_BYTES:
            most = f"{limits.MAX_MESSAGE_BYTES >> 20} MiB"
            message = f"The input refers to over {most} of responses. Send the items themselves."
            raise KvbatonError(message, param=param)

    def _key(self, response_id: str) -> str:
        return f"{self._tenant}/{response_id[:128]}"

    def _not_found(self, response_id: str, param: str) -> KvbatonError:
        kept = (
            f"Responses are kept for {self._ttl} s"
            if self._store
            else "This gateway has no --redis-url to keep any"
        )
        message = f"No response has the id {excerpt(response_id)}. {kept}."
        return KvbatonError(
            message + " Send the whole conversation as input." * (param != "response_id"),
            Code.NOT_FOUND,
            param,
        )
