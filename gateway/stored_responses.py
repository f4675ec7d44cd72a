"""The stored replies of /v1/responses, for retrieval and for the conversation's next request."""

from typing import Literal

from pydantic_core import from_json, to_json

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.response_store import Outcome, ResponseStore
from kvbaton.common.service import log
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json
from kvbaton.gateway.protocol.responses_api.items import Item, ItemReference, extended, output_item
from kvbaton.gateway.protocol.responses_api.reply import Save, response_id_of
from kvbaton.gateway.protocol.responses_api.request import ResponsesRequest

_WHY_NOT_STORED = {
    Outcome.OVER_QUOTA: "Its API key's responses would pass --response-quota.",
    Outcome.REDIS_FULL: "Redis is near its maxmemory.",
    Outcome.TOO_LARGE: "With its conversation it is over the limit for one response.",
}


class StoredResponses:
    """One tenant's. Create it for each request: it limits the bytes that the request reads."""

    def __init__(self, store: ResponseStore | None, tenant: str) -> None:
        self._store, self._tenant = store, tenant
        self._bytes_read = 0
        self._inherited = 0  # the messages that previous_response_id has given

    async def response(self, response_id: str, param: str = "response_id") -> bytes:
        return await self._read(response_id, "response", param)

    async def delete(self, response_id: str) -> None:
        if not (self._store and await self._store.delete(self._tenant, response_id)):
            raise self._not_found(response_id, "response_id")

    async def history(self, body: ResponsesRequest) -> list[Json]:
        """The conversation up to the end of this request's input, as chat messages without instructions."""
        earlier, outputs, items = [], dict[str, Json](), list[Item]()
        if body.previous_response_id:
            earlier = from_json(
                await self._read(body.previous_response_id, "messages", "previous_response_id")
            )
            self._inherited = len(earlier)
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
        if not (store := self._store):
            return None

        async def save(response: schemas.Response) -> bool:
            messages = extended(history, map(output_item, response["output"]))
            try:
                outcome = await store.write(self._tenant, response, messages, self._inherited)
            except KvbatonError:  # the store logs Redis's faults
                return False
            if outcome is not Outcome.STORED:
                log.warning("Response %s is not stored. %s", response["id"], _WHY_NOT_STORED[outcome])
            return outcome is Outcome.STORED

        return save

    async def _read(self, response_id: str, what: Literal["response", "messages"], param: str) -> bytes:
        if not (found := self._store and await self._store.read(self._tenant, response_id, what)):
            raise self._not_found(response_id, param)
        self._count(len(found), param)
        return found

    def _count(self, size: int, param: str) -> None:
        self._bytes_read += size
        if self._bytes_read > limits.MAX_MESSAGE_BYTES:
            most = f"{limits.MAX_MESSAGE_BYTES >> 20} MiB"
            message = f"The input refers to over {most} of responses. Send the items themselves."
            raise KvbatonError(message, param=param)

    def _not_found(self, response_id: str, param: str) -> KvbatonError:
        kept = (
            f'A response that ends with "store": true is kept for {self._store.ttl} s for its API key, '
            "unless it is deleted or Redis loses its data"
            if self._store
            else "This gateway has no --redis-url to keep any"
        )
        message = f"No response has the id {excerpt(response_id)}. {kept}."
        return KvbatonError(
            message + " Send the whole conversation as input." * (param != "response_id"),
            Code.NOT_FOUND,
            param,
        )
