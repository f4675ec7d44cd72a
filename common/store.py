"""All that is kept in Redis: who is alive, and the request journal. docs/redis.md has the format."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.protos.v1.router_pb2 import RequestRecord, RouterStatus
from kvbaton.protos.v1.types_pb2 import GroupInfo

PREFIX = "kvbaton:v1"  # the format's version
REGISTRATION_TTL = 6  # seconds
TIMEOUT = 2.0

_Kind = Literal["group", "router"]


@dataclass(frozen=True)
class JournalEntry:
    """A record in two parts, so that a long prompt is written once."""

    request_id: str
    request: RequestRecord | None  # id, prompt and sampling; None if Redis already has them
    progress: RequestRecord  # the rest


class Store:
    """Each method raises UNAVAILABLE if Redis does not answer in time."""

    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=Retry(NoBackoff(), 1)
            )
        except ValueError as error:
            raise KvbatonError(f"--redis-url is malformed: {error}.") from None
        self.reachable: bool | None = None  # not known before the first call

    async def ping(self) -> None:
        async with self._call():
            await self._redis.ping()

    async def stay_registered(self, entry: GroupInfo | RouterStatus) -> None:
        """Renews a registration until cancelled, then withdraws it. `entry` may change meanwhile."""
        kind: _Kind = "group" if isinstance(entry, GroupInfo) else "router"
        key, members = f"{PREFIX}:{kind}:{entry.id}", f"{PREFIX}:{kind}s"
        try:
            while True:
                with suppress(KvbatonError):
                    async with self._call(), self._redis.pipeline() as batch:
                        batch.set(key, entry.SerializeToString(), ex=REGISTRATION_TTL)
                        batch.sadd(members, entry.id)
                        batch.expire(members, REGISTRATION_TTL)
                        await batch.execute()
                await asyncio.sleep(1)
        finally:
            with suppress(redis.RedisError, OSError):
                await self._redis.delete(key)

    async def groups(self) -> list[GroupInfo]:
        return [GroupInfo.FromString(value) for value in await self._registered("group")]

    async def routers(self) -> list[RouterStatus]:
        return [RouterStatus.FromString(value) for value in await self._registered("router")]

    async def write_journal(self, entries: Iterable[JournalEntry], ttl: int) -> list[str]:
        """Returns the ids whose `request` part Redis turns out to have lost."""
        ids = []
        async with self._call(), self._redis.pipeline() as batch:
            for entry in entries:
                key = f"{PREFIX}:request:{entry.request_id}"
                parts = {"progress": entry.progress} | ({"request": entry.request} if entry.request else {})
                batch.hset(key, mapping={name: part.SerializeToString() for name, part in parts.items()})
                batch.expire(key, ttl)
                batch.hexists(key, "request")
                ids.append(entry.request_id)
            replies = await batch.execute()
        return [request_id for request_id, whole in zip(ids, replies[2::3], strict=True) if not whole]

    async def read_journal(self, request_id: str) -> RequestRecord | None:
        async with self._call():
            parts = await self._redis.hmget(f"{PREFIX}:request:{request_id}", ["request", "progress"])
        # Concatenated protobuf messages parse as one.
        return None if None in parts else RequestRecord.FromString(b"".join(parts))

    async def close(self) -> None:
        await self._redis.aclose()

    async def _registered(self, kind: _Kind) -> list[bytes]:
        async with self._call():
            ids = sorted(member.decode() for member in await self._redis.smembers(f"{PREFIX}:{kind}s"))
            values = await self._redis.mget([f"{PREFIX}:{kind}:{id}" for id in ids]) if ids else []
            if expired := [id for id, value in zip(ids, values, strict=True) if value is None]:
                await self._redis.srem(f"{PREFIX}:{kind}s", *expired)
        return [value for value in values if value is not None]

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            if self.reachable:
                log.warning("Redis is unreachable; serving goes on without it: %s", error)
            self.reachable = False
            raise KvbatonError(f"Redis is unreachable: {error}", Code.UNAVAILABLE) from None
        if self.reachable is False:
            log.info("Redis is reachable")
        self.reachable = True


@asynccontextmanager
async def open_store(url: str | None) -> AsyncIterator[Store | None]:
    """A service may start before its Redis does, so a silent one is only reported."""
    if url is None:
        yield None
        return
    store = Store(url)
    try:
        try:
            await store.ping()
        except KvbatonError as error:
            log.warning("%s Still trying; check --redis-url.", error)
        yield store
    finally:
        await store.close()
