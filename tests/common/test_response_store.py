"""Stored responses in a real Redis."""

import asyncio
import json
import random

import pytest
import redis

from kvbaton.common import limits
from kvbaton.common.response_store import FREED_PER_CALL, Outcome, ResponseStore
from kvbaton.common.store import open_store

PARTS, EXPIRIES = (f"kvbaton:v1:response:v2:a:{name}" for name in ("parts", "expiries"))
QUOTA = 100_000


@pytest.fixture
async def store(redis_url):
    async with open_store(redis_url) as opened:
        yield ResponseStore(opened, 600, QUOTA)


@pytest.fixture
def admin(redis_url):
    with redis.from_url(redis_url) as client:
        yield client


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def large(id, size=30_000):
    return {"id": id, "metadata": {id: "x" * size}}


def expire(admin, *ids):
    admin.zadd(EXPIRIES, dict.fromkeys(ids, 1), xx=True)


async def read(store, id, what="messages", tenant="a"):
    found = await store.read(tenant, id, what)
    return found and json.loads(found)


async def test_gateways_together_keep_to_a_tenants_quota(store, redis_url):
    async with open_store(redis_url) as opened:
        stores = [store, ResponseStore(opened, 600, QUOTA)]
        outcomes = await asyncio.gather(*(stores[i % 2].write("a", large(f"r{i}"), []) for i in range(20)))
    assert (outcomes.count(Outcome.STORED), outcomes.count(Outcome.OVER_QUOTA)) == (3, 17)
    for i, outcome in enumerate(outcomes):
        assert await read(store, f"r{i}", "response") == (
            large(f"r{i}") if outcome is Outcome.STORED else None
        )
    assert await store.write("b", large("other"), []) is Outcome.STORED
    assert (await read(store, "other"), await store.delete("a", "other")) == (None, False)
    assert await read(store, "other", tenant="b") == []


async def test_expiry_and_deletion_free_the_quota(store, admin):
    async def fits(id):
        return await store.write("a", large(id), said(id)) is Outcome.STORED

    assert [await fits(id) for id in "abcd"] == [True, True, True, False]
    assert [await store.delete("a", "a"), await store.delete("a", "a")] == [True, False]
    assert [await fits(id) for id in "de"] == [True, False]
    expire(admin, "b")
    assert (await read(store, "b"), await fits("e"), await fits("f")) == (None, True, False)


async def test_as_many_expired_responses_are_freed_as_a_new_one_needs(store, admin):
    store, ids = ResponseStore(store.redis, 600, 300_000), [f"r{i}" for i in range(2 * FREED_PER_CALL + 50)]
    assert {await store.write("a", {"id": id}, []) for id in ids} == {Outcome.STORED}
    expire(admin, *ids)
    assert await store.write("a", large("new", 290_000), []) is Outcome.STORED


async def test_the_keys_expire_with_the_last_response(store, admin):
    await store.write("a", {"id": "long"}, [])
    await ResponseStore(store.redis, 5, QUOTA).write("a", {"id": "short"}, [])
    last, first = admin.zscore(EXPIRIES, "long"), admin.zscore(EXPIRIES, "short")
    assert (admin.pexpiretime(PARTS), admin.pexpiretime(EXPIRIES), first < last) == (last, last, True)


@pytest.mark.parametrize("by_id", [True, False], ids=["by id", "sent whole"])
async def test_a_conversation_stores_each_turn_and_its_instructions_once(store, admin, by_id):
    store, turns = ResponseStore(store.redis, 600, 1 << 30), 1000 if by_id else 100
    repeated, messages, sizes = {"instructions": "i" * 20_000, "tools": [{"name": "t" * 20_000}]}, [], []
    for turn in range(turns):
        inherited, messages = len(messages) * by_id, messages + said(f"{turn:0100}")
        assert await store.write("a", {"id": f"r{turn:03}"} | repeated, messages, inherited) is Outcome.STORED
        sizes.append(int(admin.hget(PARTS, "bytes")))
    assert sizes[-1] - sizes[0] == (turns - 1) * (sizes[1] - sizes[0]) < turns * 1000
    assert admin.memory_usage(PARTS, samples=0) + admin.memory_usage(EXPIRIES, samples=0) < 1.25 * sizes[-1]

    admin.config_resetstat()
    assert await read(store, f"r{turn:03}") == messages
    assert admin.info("commandstats")["cmdstat_eval"]["calls"] == 1
    assert await read(store, "r000", "response") == {"id": "r000"} | repeated


async def test_a_parent_may_go_while_its_child_is_generated(store):
    await store.write("a", {"id": "parent"}, said("One"))
    await store.delete("a", "parent")
    assert await store.write("a", {"id": "child"}, said("One", "Two"), 1) is Outcome.STORED
    assert await read(store, "child") == said("One", "Two")


async def test_branches_outlive_their_parents_and_leave_nothing_behind(store, admin):
    store, rng, kept = ResponseStore(store.redis, 600, 1 << 30), random.Random(0), {}
    for step in range(300):
        id = rng.choice([*kept, None])
        if id and rng.random() < 0.4:
            del kept[id]
            assert await store.delete("a", id) if step % 2 else expire(admin, id) is None
            assert (await read(store, id), await read(store, id, "response")) == (None, None)
        else:
            earlier = kept.get(id, [])
            kept[f"r{step}"] = messages = earlier + said(*rng.choices("ab", k=rng.randrange(3)))
            for _ in range(2):  # as when a call is retried
                response = {"id": f"r{step}", "instructions": rng.choice("ab") * 1000}
                assert await store.write("a", response, messages, len(earlier)) is Outcome.STORED
    await store.write("a", {"id": "last"}, [])
    for id, messages in kept.items():
        assert (await read(store, id), await store.delete("a", id)) == (messages, True)
    assert sorted(admin.hkeys(PARTS)) == [b"bytes", b"last", b"last:needs"]
    assert (await store.delete("a", "last"), admin.dbsize()) == (True, 0)


@pytest.mark.parametrize("policy", ["volatile-lru", "noeviction"])
async def test_responses_never_fill_redis(store, admin, policy):
    store = ResponseStore(store.redis, 600, 1 << 30)
    admin.config_set("maxmemory", 8 << 20, "maxmemory-policy", policy)
    await store.write("a", {"id": "mine"}, said("One"))
    outcomes = {await store.write("b", large(f"r{i}", 200_000), []) for i in range(60)}
    assert (outcomes, admin.info("stats")["evicted_keys"]) == ({Outcome.STORED, Outcome.REDIS_FULL}, 0)
    admin.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
    assert (await read(store, "mine"), await store.delete("a", "mine")) == (said("One"), True)


@pytest.mark.parametrize("key", [PARTS, EXPIRIES])
async def test_a_tenant_starts_anew_if_redis_has_lost_one_of_its_keys(store, admin, key):
    await store.write("a", large("old", 90_000), said("One"))
    admin.delete(key)
    assert await read(store, "old") is None
    assert await store.write("a", large("new", 90_000), said("One", "Two"), 1) is Outcome.STORED
    assert await read(store, "new") == said("One", "Two")


async def test_a_response_has_a_limit_of_its_own(store):
    assert (
        await store.write("a", {"id": "r"}, said("x" * limits.MAX_STORED_RESPONSE_BYTES)) is Outcome.TOO_LARGE
    )
