"""Reads and parses request bodies, within one limit on the memory of all of them."""

import asyncio
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.ignored_fields import IgnoredFields
from kvbaton.gateway.protocol.base import RequestModel, UnknownFields

Body = TypeVar("Body", bound=RequestModel)
LARGE_BYTES = 256 << 10  # parsing such a body pauses the streams, for up to a few tenths of a second
GAP_SECONDS_PER_MIB = 0.02  # for the streams to catch up before each such pause
MAX_GAP_SECONDS = 0.1


class Uploads:
    """At the limit, the largest body is refused. So a few huge ones cannot keep the small ones out."""

    def __init__(self, ignored_fields: IgnoredFields) -> None:
        self._ignored_fields = ignored_fields
        self._sizes: dict[asyncio.Timeout, int] = {}  # bytes so far, by the deadline that ends the upload
        self._total = 0
        self._parsing = asyncio.Lock()  # for large bodies

    async def read(self, request: Request, kind: type[Body]) -> Body:
        self._sizes[deadline := asyncio.timeout(limits.UPLOAD_SECONDS)] = 0
        try:
            async with deadline:
                return await self._read(request, kind, deadline)
        except TimeoutError:
            if deadline in self._sizes:
                raise HTTPException(408, f"the body took over {limits.UPLOAD_SECONDS} s") from None
            message = "Too many large bodies are arriving at once. Try again shortly."
            raise KvbatonError(message, Code.RESOURCE_EXHAUSTED) from None
        except ClientDisconnect:
            raise KvbatonError("The client left.", Code.CANCELLED) from None
        finally:
            self._total -= self._sizes.pop(deadline, 0)

    async def _read(self, request: Request, kind: type[Body], deadline: asyncio.Timeout) -> Body:
        parts, size = [], 0
        try:
            async for part in request.stream():
                parts.append(part)
                if (size := size + len(part)) > limits.MAX_MESSAGE_BYTES:
                    raise HTTPException(413, f"the body is over {limits.MAX_MESSAGE_BYTES >> 20} MiB")
                self._count(deadline, len(part))
            if size <= LARGE_BYTES:
                return self._parse(kind, parts)
            async with self._parsing:
                await asyncio.sleep(gap := min(GAP_SECONDS_PER_MIB * size / 2**20, MAX_GAP_SECONDS))
                body = self._parse(kind, parts)
                await asyncio.sleep(gap)  # the body is converted to the router's messages next
            return body
        finally:
            parts.clear()  # an exception's traceback would keep them

    def _parse(self, kind: type[Body], parts: list[bytes]) -> Body:
        body = kind.parse(b"".join(parts), unknown := UnknownFields())
        self._ignored_fields.report(unknown.ignored)
        return body

    def _count(self, deadline: asyncio.Timeout, size: int) -> None:
        if deadline in self._sizes:
            self._sizes[deadline] += size
            self._total += size
        while self._total > limits.MAX_UPLOAD_BYTES:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self._total -= self._sizes.pop(largest)
            if not largest.expired():
                largest.reschedule(0)
