"""Keeps the replies of /v1/responses in Redis, within a quota for each tenant. See docs/architecture.md.

A tenant's responses are made of parts, which are pieces of JSON. A response needs its large fields and the
last message of its conversation, and a message needs the one before it. Fields and messages are named by a
hash, so each is stored once however many need it. It is freed with the last of those.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from kvbaton.common import limits
from kvbaton.common.store import RedisStore

FORMAT = "v2"
SHARED_BYTES = 512  # a longer field of a response is a part of its own
PART_OVERHEAD = 400  # about the bytes that Redis needs for a part, beside its JSON
MEMORY_SHARE = 0.75  # of Redis's maxmemory. Responses stay below it, so that they cause no eviction.
FREED_PER_CALL = 256  # expired responses, unless a new one needs the room of more

_COMMON = f"""
local parts, expiries, format_1, id = KEYS[1], KEYS[2], KEYS[3], ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function is_kept()
  return tonumber(redis.call('ZSCORE', expiries, id) or 0) > now and redis.call('HEXISTS', parts, id) == 1
end

local function free(response)
  local unused, bytes = {{response}}, 0
  while #unused > 0 do
    local name = table.remove(unused)
    for needed in redis.call('HGET', parts, name .. ':needs'):gmatch('%S+') do
      if redis.call('HINCRBY', parts, needed .. ':users', -1) == 0 then table.insert(unused, needed) end
    end
    bytes = bytes + redis.call('HSTRLEN', parts, name) + {PART_OVERHEAD}
    redis.call('HDEL', parts, name, name .. ':needs', name .. ':users')
  end
  redis.call('HINCRBY', parts, 'bytes', -bytes)
end

-- If Redis has evicted one of the two keys, the other is of no use.
local function drop_if_incomplete()
  if redis.call('EXISTS', parts, expiries) == 1 then redis.call('UNLINK', parts, expiries) end
end

-- ZREM comes first, since a full Redis lets a script go on once it has written.
local function remove(response)
  if redis.call('ZREM', expiries, response) == 1 then free(response) end
  drop_if_incomplete()
end

local function remove_expired()
  drop_if_incomplete()
  local expired = redis.call('ZRANGEBYSCORE', expiries, 0, now, 'LIMIT', 0, {FREED_PER_CALL})
  for _, response in ipairs(expired) do remove(response) end
  return #expired > 0
end
"""

_READ = f"""{_COMMON}
if not is_kept() then
  local whole = redis.call('HGET', format_1, ARGV[2])
  return whole and whole:sub(2, -2)
end
local found, needs = {{}}, redis.call('HGET', parts, id .. ':needs')
if ARGV[2] == 'response' then
  found[1] = redis.call('HGET', parts, id)
  for name in needs:gmatch('field:%x+') do table.insert(found, redis.call('HGET', parts, name)) end
else
  local backwards, name = {{}}, needs:match('message:%x+') or ''
  while name ~= '' do
    local part = redis.call('HMGET', parts, name, name .. ':needs')
    backwards[#backwards + 1], name = part[1], part[2]
  end
  for i = #backwards, 1, -1 do table.insert(found, backwards[i]) end
end
return table.concat(found, ',')
"""

_DELETE = f"""{_COMMON}
remove_expired()
if not is_kept() then return redis.call('DEL', format_1) end
remove(id)
return 1
"""

# From ARGV[5] on, each part is a name, its needs and its JSON, and comes after those that it needs.
_WRITE = f"""{_COMMON}
local expiry, quota, assumed = now + ARGV[2] * 1000, tonumber(ARGV[3]), ARGV[4]
local function is_stored(name) return redis.call('HEXISTS', parts, name) == 1 end
local function room() return quota - (redis.call('HGET', parts, 'bytes') or 0) end

local most = 0
for i = 5, #ARGV, 3 do most = most + #ARGV[i + 2] + {PART_OVERHEAD} end
while remove_expired() and most > room() do end
if is_kept() then return 0 end  -- the call is a retry
if assumed ~= '' and not is_stored(assumed) then return 1 end

local new, bytes = {{}}, 0
for i = 5, #ARGV, 3 do
  if not is_stored(ARGV[i]) then new[#new + 1], bytes = i, bytes + #ARGV[i + 2] + {PART_OVERHEAD} end
end
if bytes > room() then return 2 end
local memory = redis.pcall('INFO', 'memory')  -- an ACL may forbid it
if type(memory) == 'string' then
  local limit = tonumber(memory:match('\\nmaxmemory:(%d+)') or 0)
  if limit > 0 and memory:match('\\nused_memory:(%d+)') + bytes > {MEMORY_SHARE} * limit then return 3 end
end

for _, i in ipairs(new) do
  redis.call('HSET', parts, ARGV[i], ARGV[i + 2], ARGV[i] .. ':needs', ARGV[i + 1])
  for needed in ARGV[i + 1]:gmatch('%S+') do redis.call('HINCRBY', parts, needed .. ':users', 1) end
end
redis.call('HINCRBY', parts, 'bytes', bytes)
redis.call('ZADD', expiries, expiry, id)
local last = redis.call('ZRANGE', expiries, -1, -1, 'WITHSCORES')[2]
redis.call('PEXPIREAT', parts, last)
redis.call('PEXPIREAT', expiries, last)
return 0
"""


class Outcome(Enum):
    STORED = 0
    CONVERSATION_GONE = 1  # the messages that were assumed to be stored are not
    OVER_QUOTA = 2
    REDIS_FULL = 3
    TOO_LARGE = 4


class _Part(NamedTuple):
    name: str
    needs: str  # names, with spaces between them
    json: bytes


@dataclass(frozen=True)
class ResponseStore:
    """Each method is one atomic call to Redis, and raises UNAVAILABLE if that fails."""

    redis: RedisStore
    ttl: int  # seconds
    quota: int  # bytes for each tenant

    async def read(self, tenant: str, id: str, what: Literal["response", "messages"]) -> bytes | None:
        """The JSON of a response, or of the list of its conversation's messages."""
        inner = await self._evaluate(_READ, tenant, id, what)
        return None if inner is None else (b"{%b}" if what == "response" else b"[%b]") % inner

    async def delete(self, tenant: str, id: str) -> bool:
        return bool(await self._evaluate(_DELETE, tenant, id))

    async def write(
        self, tenant: str, response: Mapping[str, Any], messages: Sequence[object], inherited: int = 0
    ) -> Outcome:
        """The first `inherited` messages are another response's. A second call sends them if that is gone."""
        chain = list(_message_parts(messages))
        own = _response_parts(response, chain[-1:])
        size = sum(len(part.json) for part in chain + own)
        if size > limits.MAX_STORED_RESPONSE_BYTES or len(chain) > limits.MAX_MESSAGES:
            return Outcome.TOO_LARGE

        async def write_from(first: int) -> Outcome:
            assumed = chain[first - 1].name if first else ""
            values = [value for part in chain[first:] + own for value in part]
            return Outcome(
                await self._evaluate(_WRITE, tenant, response["id"], self.ttl, self.quota, assumed, *values)
            )

        outcome = await write_from(inherited)
        return await write_from(0) if outcome is Outcome.CONVERSATION_GONE else outcome

    async def _evaluate(self, script: str, tenant: str, id: str, *values: bytes | str | int) -> Any:
        start, id = f"{self.redis.prefix}:response", id[:128]
        keys = [f"{start}:{FORMAT}:{tenant}:{name}" for name in ("parts", "expiries")]
        return await self.redis.evaluate(script, [*keys, f"{start}:{tenant}/{id}"], [id, *values])


def _named_by_hash(kind: str, needs: str, json: bytes) -> _Part:
    return _Part(f"{kind}:{blake2b(needs.encode() + json, digest_size=16).hexdigest()}", needs, json)


def _message_parts(messages: Sequence[object]) -> Iterator[_Part]:
    previous = ""
    for message in messages:
        yield (part := _named_by_hash("message", previous, to_json(message)))
        previous = part.name


def _response_parts(response: Mapping[str, Any], last_message: list[_Part]) -> list[_Part]:
    """Its large fields, and then the rest of it. Their JSON has no outer braces."""
    fields = [to_json({name: value})[1:-1] for name, value in response.items()]
    shared = [_named_by_hash("field", "", field) for field in fields if len(field) > SHARED_BYTES]
    rest = b",".join(field for field in fields if len(field) <= SHARED_BYTES)
    return [*shared, _Part(response["id"], " ".join(part.name for part in shared + last_message), rest)]
