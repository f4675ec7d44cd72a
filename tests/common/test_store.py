import asyncio

import pytest
import redis.asyncio

from kvbaton import KvbatonError
from kvbaton.common.store import JournalEntry, WriteResult, open_store
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_CANCELLED, REQUEST_STATE_RUNNING, RequestRecord
from tests.support.mesh import free_port


async def test_the_journal_has_one_writer_at_a_time(redis_url):
    async def write(epoch, writer, with_request=True):
        parts = (
            RequestRecord(request_id="r") if with_request else None,
            RequestRecord(state=REQUEST_STATE_RUNNING, epoch=epoch),
        )
        return (await store.write_journal([JournalEntry("r", epoch, writer, *parts)], 60))[0]

    async with open_store(redis_url) as store:
        assert [await write(1, "a", with_request=False), await write(1, "a")] == [
            WriteResult.INCOMPLETE,
            WriteResult.WRITTEN,
        ]
        assert [await write(1, "b"), await write(2, "b")] == [
            WriteResult.OWNED_BY_OTHER_WRITER,
            WriteResult.WRITTEN,
        ]
        assert (await write(1, "a"), (await store.read_journal("r")).epoch) == (WriteResult.SUPERSEDED, 2)
        await store.cancel("r", 60)
        assert (await write(3, "c"), (await store.read_journal("r")).state) == (
            WriteResult.CANCELLED,
            REQUEST_STATE_CANCELLED,
        )


async def test_a_cancellation_is_never_lost_in_a_call_to_redis(redis_url):
    async def poll():
        for _ in range(1000):
            await store.groups()

    async with open_store(redis_url) as store:
        for iterations in range(40):
            polling = asyncio.create_task(poll())
            for _ in range(iterations):
                await asyncio.sleep(0)
            polling.cancel()
            await asyncio.wait([polling])
            assert polling.cancelled()


async def test_connections_to_a_demoted_primary_are_closed(redis_url):
    """The next ones go to whichever server the name leads to by then."""
    async with open_store(redis_url) as store, redis.asyncio.from_url(redis_url) as admin:
        await store.cancel("r", 60)
        connections = {client["id"] for client in await admin.client_list()}
        await admin.replicaof("127.0.0.1", free_port())
        with pytest.raises(KvbatonError, match="read only replica"):
            await store.cancel("r", 60)
        assert (store.reachable, store.writable) == (True, False)
        await admin.replicaof("NO", "ONE")
        await store.cancel("r", 60)
        assert connections & {client["id"] for client in await admin.client_list()} == {
            str(await admin.client_id())
        }
