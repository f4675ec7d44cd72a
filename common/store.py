"""The connection to Redis, for registrations, the journal and events. docs/architecture.md has the keys."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, TypeVar

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvbaton.common.credentials import slow_hash
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.protos.v1.router_pb2 import (
    REQUEST_STATE_CANCELLED,
    REQUEST_STATE_FINISHED,
    MeshEvent,
    MeshEvents,
    RequestRecord,
    RouterStatus,
)
from kvbaton.protos.v1.types_pb2 import GroupInfo

PREFIX = "kvbaton:v1"  # the format's version
REGISTRATION_TTL = 6  # seconds
EVENTS_TTL = 24 * 3600  # seconds
TIMEOUT = 1.0
# A Redis that is nearly full takes some writes and refuses others.
WRITABLE_AFTER = 10  # seconds with no refused write
MAX_CONNECTIONS = 10_000  # the library's default would fail a burst of requests

_Kind = Literal["group", "router"]
_Entry = TypeVar("_Entry", GroupInfo, RouterStatus)


@dataclass(frozen=True)
class JournalEntry:
    """A record in two parts, so that a long prompt is written only once. A None part is not rewritten."""

    key: str
    epoch: int
    writer: str  # the first writer at an epoch owns the record until a higher epoch is written
    request: RequestRecord | None  # id, prompt and sampling
    progress: RequestRecord | None  # all other fields


class WriteResult(Enum):
    WRITTEN = 0
    INCOMPLETE = 1  # Redis has lost a part
    CANCELLED = 2
    SUPERSEDED = 3  # the record has a higher epoch; nothing was written
    OWNED_BY_OTHER_WRITER = 4  # another router claimed this epoch first; nothing was written


_WRITE = """
local results = {}
for i, key in ipairs(KEYS) do
  local epoch, writer, request, progress = tonumber(ARGV[4*i-2]), ARGV[4*i-1], ARGV[4*i], ARGV[4*i+1]
  local stored = redis.call('HMGET', key, 'epoch', 'writer', 'cancelled')
  local highest = tonumber(stored[1] or 0)
  if highest > epoch then
    results[i] = 3
  elseif highest == epoch and stored[2] ~= writer then
    results[i] = 4
  else
    if request ~= '' then redis.call('HSET', key, 'epoch', epoch, 'writer', writer, 'request', request) end
    if progress ~= '' then redis.call('HSET', key, 'progress', progress) end
    redis.call('EXPIRE', key, ARGV[1])
    results[i] = stored[3] and 2 or 1 - redis.call('HEXISTS', key, 'request')
  end
end
return results
"""


class RedisStore:
    """Each method raises UNAVAILABLE if Redis does not answer in time."""

    def __init__(self, url: str, mesh_name: str | None = None, mesh_token: str | None = None) -> None:
        """Each named mesh has keys of its own. `mesh_token` signs the registrations."""
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                max_connections=MAX_CONNECTIONS,
                socket_timeout=TIMEOUT,
                socket_connect_timeout=TIMEOUT,
                retry=Retry(NoBackoff(), 1),
            )
            self._redis.connection_pool.make_connection()  # only this checks the URL's options
        except (ValueError, TypeError):  # their messages may contain the password, so they are not shown
            form = "redis[s]://[USER:PASSWORD@]HOST:PORT[/DB][?ssl_ca_certs=FILE]"
            raise KvbatonError(
                f"--redis-url is malformed. Write {form}, percent-encoding the password."
            ) from None
        self.prefix = f"{PREFIX}:mesh:{mesh_name}" if mesh_name else PREFIX  # of every key
        self._signing_key = slow_hash(mesh_token, b"kvbaton registration", 32) if mesh_token else None
        self._ignored: dict[_Kind, dict[str, Any]] = {
            "group": {},
            "router": {},
        }  # with another signature, by id
        self.reachable: bool | None = None  # not known before the first call
        self._last_refusal: float | None = None  # None while it takes writes

    @property
    def writable(self) -> bool:
        return bool(self.reachable) and self._last_refusal is None

    @property
    def ignored_groups(self) -> list[GroupInfo]:
        """Those that the last call of `groups` left out."""
        return list(self._ignored["group"].values())

    async def ping(self) -> None:
        async with self._call():
            await self._redis.ping()

    async def stay_registered(self, entry: GroupInfo | RouterStatus) -> None:
        """Renews a registration until cancelled, then withdraws it. `entry` may change meanwhile."""
        kind: _Kind = "group" if isinstance(entry, GroupInfo) else "router"
        key, members = f"{self.prefix}:{kind}:{entry.id}", f"{self.prefix}:{kind}s"
        try:
            while True:
                with suppress(KvbatonError):
                    async with self._call(), self._redis.pipeline() as batch:
                        batch.set(key, entry.SerializeToString(), ex=REGISTRATION_TTL)
                        batch.set(f"{key}:signature", self._signature(entry), ex=REGISTRATION_TTL)
                        batch.sadd(members, entry.id)
                        batch.expire(members, REGISTRATION_TTL)
                        await batch.execute()
                await asyncio.sleep(1)
        finally:
            with suppress(redis.RedisError, OSError):
                if self.reachable:
                    await self._redis.delete(key)

    async def groups(self) -> list[GroupInfo]:
        return await self._registered("group", GroupInfo)

    async def routers(self, with_any_token: bool = False) -> list[RouterStatus]:
        return await self._registered("router", RouterStatus, with_any_token)

    async def write_journal(self, entries: Sequence[JournalEntry], ttl: int) -> list[WriteResult]:
        keys = [f"{self.prefix}:request:{entry.key}" for entry in entries]
        values = [
            value
            for e in entries
            for value in (
                e.epoch,
                e.writer,
                *(p.SerializeToString() if p else b"" for p in (e.request, e.progress)),
            )
        ]
        async with self._call():
            return list(map(WriteResult, await self._redis.eval(_WRITE, len(keys), *keys, ttl, *values)))

    async def read_journal(self, key: str) -> RequestRecord | None:
        async with self._call(fail_fast=True):
            *parts, cancelled = await self._redis.hmget(
                f"{self.prefix}:request:{key}", "request", "progress", "cancelled"
            )
        if None in parts:
            return None
        record = RequestRecord.FromString(b"".join(parts))  # concatenated protobuf messages parse as one
        if cancelled and record.state != REQUEST_STATE_FINISHED:
            record.state = REQUEST_STATE_CANCELLED
        return record

    async def cancel(self, key: str, ttl: int) -> None:
        """Marks the request as cancelled. The router that runs it, if any, finds out at its next write."""
        async with self._call(fail_fast=True), self._redis.pipeline() as batch:
            await (
                batch.hset(f"{self.prefix}:request:{key}", "cancelled", 1)
                .expire(f"{self.prefix}:request:{key}", ttl)
                .execute()
            )

    async def count_router_crashes(self, key: str, change: int, ttl: int) -> int:
        """Adds to the request's count, and returns the new one."""
        name = f"{self.prefix}:request:{key}"
        async with self._call(fail_fast=True), self._redis.pipeline() as batch:
            if not change:
                return int(await self._redis.hget(name, "router_crashes") or 0)
            return int((await batch.hincrby(name, "router_crashes", change).expire(name, ttl).execute())[0])

    async def evaluate(self, script: str, keys: Sequence[str], values: Sequence[bytes | str | int]) -> Any:
        """Runs a Lua script. Its keys must begin with `prefix`."""
        async with self._call():
            return await self._redis.eval(script, len(keys), *keys, *values)

    async def write_events(self, events: Sequence[MeshEvent]) -> None:
        async with self._call():
            await self._redis.set(
                f"{self.prefix}:events", MeshEvents(events=events).SerializeToString(), EVENTS_TTL
            )

    async def read_events(self) -> list[MeshEvent]:
        async with self._call():
            return list(MeshEvents.FromString(await self._redis.get(f"{self.prefix}:events") or b"").events)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _registered(
        self, kind: _Kind, message: type[_Entry], with_any_token: bool = False
    ) -> list[_Entry]:
        """Leaves out those with another mesh token, so that the token is never sent to their addresses."""
        async with self._call():
            ids = sorted(member.decode() for member in await self._redis.smembers(f"{self.prefix}:{kind}s"))
            keys = [f"{self.prefix}:{kind}:{id}{suffix}" for id in ids for suffix in ("", ":signature")]
            found = await self._redis.mget(keys) if ids else []
            if expired := [id for id, value in zip(ids, found[::2], strict=True) if value is None]:
                await self._redis.srem(f"{self.prefix}:{kind}s", *expired)
        entries, ignored = [], {}
        for value, signature in zip(found[::2], found[1::2], strict=True):
            if value is not None:
                entry = message.FromString(value)
                if with_any_token or hmac.compare_digest(signature or b"", self._signature(entry)):
                    entries.append(entry)
                else:
                    ignored[entry.id] = entry
        for id in sorted(ignored.keys() - self._ignored[kind].keys()):
            log.warning("Ignoring %s in Redis: its --mesh-token or its protocol is not this service's.", id)
        self._ignored[kind] = ignored
        return entries

    def _signature(self, entry: GroupInfo | RouterStatus) -> bytes:
        """Empty with no mesh token."""
        signed = f"{entry.id} {entry.address}".encode()
        return hmac.digest(self._signing_key, signed, "sha256") if self._signing_key else b""

    @asynccontextmanager
    async def _call(self, fail_fast: bool = False) -> AsyncIterator[None]:
        """Wraps each Redis call, to convert its errors and to keep `reachable` up to date.

        A call that a client waits for uses `fail_fast`: while Redis is known to be unreachable it fails at
        once, and only the background calls try to reconnect.
        """
        if fail_fast and self.reachable is False:
            raise KvbatonError("Redis is unreachable. Try again shortly.", Code.UNAVAILABLE)
        task = asyncio.current_task()
        cancellations = task.cancelling() if task else 0
        try:
            yield
        except redis.ResponseError as error:  # it answers, but is full, read-only or the like
            await self._on_refusal(error)
            raise KvbatonError(f"Redis refuses a command: {error}", Code.UNAVAILABLE) from None
        except (redis.RedisError, OSError) as error:
            if self.reachable:
                log.warning("Redis is unreachable; serving goes on without it: %s", error)
            self.reachable = False
            raise KvbatonError(f"Redis is unreachable: {error}", Code.UNAVAILABLE) from None
        finally:
            if task and task.cancelling() > cancellations:  # redis-py's wait_for can swallow a cancel
                raise asyncio.CancelledError
        if self.reachable is False:
            log.info("Redis is reachable")
        self.reachable = True
        if self._last_refusal and time.monotonic() > self._last_refusal + WRITABLE_AFTER:
            log.info("Redis takes writes again")
            self._last_refusal = None

    async def _on_refusal(self, error: Exception) -> None:
        if self._last_refusal is None:
            log.warning("Redis refuses writes; serving goes on without the journal: %s", error)
        self._last_refusal = time.monotonic()
        if isinstance(error, redis.ReadOnlyError):  # after a failover, new connections reach the new primary
            await self._redis.connection_pool.disconnect(inuse_connections=False)


@asynccontextmanager
async def open_store(
    url: str | None, mesh_name: str | None = None, mesh_token: str | None = None
) -> AsyncIterator[RedisStore | None]:
    """A service may start before its Redis does, so an unreachable Redis only causes a warning."""
    if url is None:
        yield None
        return
    store = RedisStore(url, mesh_name, mesh_token)
    try:
        try:
            await store.ping()
        except KvbatonError as error:
            log.warning("%s Still trying; check its URL.", error)
        yield store
    finally:
        await store.close()
