import asyncio

from kvbaton.common.store import open_store


async def test_a_cancellation_is_never_lost_in_a_call_to_redis(redis_url):
    async def poll():
        for _ in range(1000):
            await store.groups()

    async with open_store(redis_url) as store:
        for turns in range(40):
            polling = asyncio.create_task(poll())
            for _ in range(turns):
                await asyncio.sleep(0)
            polling.cancel()
            await asyncio.wait([polling])
            assert polling.cancelled()
