"""Keys, and a key's requests, share a mesh. The times are virtual, so they are the same in every run."""

import asyncio
import random
from contextlib import suppress

import pytest

from kvbaton import Code, KvbatonError
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.ranks import Costs
from tests.support.simulation import answer, assert_clean, mesh_of

KEYS = ("heavy", "light")
LAYOUTS = [{"prefill": 0}, {"remote_prefill": "always"}, {"remote_prefill": "auto", "pp": 2}]
SLOW = Costs(step=0.01, token=0.001, restart=0.02)


def prompt(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def options(max_tokens, **more):
    return {"max_tokens": max_tokens, "ignore_eos": True, "seed": 1} | more


def now():
    return asyncio.get_running_loop().time()


async def seconds_for(request):
    start = now()
    await request
    return now() - start


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("scarce", [{"max_sequences": 8}, {"kv_blocks": 24}])
@pytest.mark.slow
def test_many_choices_give_way_to_a_small_request_and_keep_their_tokens(tiny, layout, key, scarce):
    async def main():
        async with mesh_of(tiny(), api_key=KEYS, **scarce | layout) as mesh:
            expected = await answer(mesh, [1], large := options(200, n=16))
            answering = asyncio.create_task(answer(mesh, [1], large))
            await asyncio.sleep(0.1)
            for seed in range(4):
                assert await seconds_for(answer(mesh, prompt(70, seed), options(2), key=key)) < 0.06
            assert not answering.done()
            assert await answering == expected
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("key", "batch"), [("heavy", "b"), ("light", "b"), ("light", None)])
@pytest.mark.slow
def test_many_long_prompts_give_way_to_a_small_request(tiny, layout, key, batch):
    async def main():
        async with mesh_of(tiny(), costs=SLOW, api_key=KEYS, max_queue=32, max_sequences=8, **layout) as mesh:
            many = [answer(mesh, prompt(500, seed), options(3, batch_id=batch)) for seed in range(32)]
            answering = asyncio.gather(*many)
            await asyncio.sleep(0.2)
            for seed in range(4):
                assert await seconds_for(answer(mesh, prompt(70, -seed - 99), options(2), key=key)) < 1
            assert not answering.done()
            await answering
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_a_flood_from_one_key_leaves_another_on_target(tiny, layout):
    """The mesh can serve about five of these requests a second."""

    async def on_target(mesh, key, seed):
        with suppress(KvbatonError):
            stream = mesh.client.with_key(key).stream(prompt(128, seed), **options(32))
            sent, times = now(), [now() async for event in stream if event.token_ids]
            return times[0] - sent < 2 and (times[-1] - times[0]) / 31 < 0.05
        return False

    async def arrivals(mesh, key, rate):
        rng, sent, end = random.Random(key), [], now() + 12
        while now() < end:
            await asyncio.sleep(rng.expovariate(rate))
            sent.append(asyncio.create_task(on_target(mesh, key, rng.random())))
        return sum(await asyncio.gather(*sent)) / len(sent)

    async def main():
        async with mesh_of(
            tiny(), costs=SLOW, api_key=KEYS, max_queue=64, max_sequences=32, **layout
        ) as mesh:
            heavy, light = await asyncio.gather(arrivals(mesh, "heavy", 50), arrivals(mesh, "light", 1.5))
            assert heavy < 0.5 < 0.9 <= light
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_priority_orders_one_keys_requests_and_gains_nothing_over_another_key(tiny, layout):
    async def main():
        async with mesh_of(tiny(), api_key=KEYS, max_sequences=2, **layout) as mesh:
            ended = []

            async def send(key, priority, seed):
                await answer(mesh, prompt(40, seed), options(50, priority=priority), key=key)
                ended.append((key, priority))

            await asyncio.gather(*(send("heavy", p, seed) for seed, p in enumerate([5, 5, 0, 0, -5, -5])))
            assert [priority for _, priority in ended] == [-5, -5, 0, 0, 5, 5]
            ended.clear()
            await asyncio.gather(*(send("heavy", -999, seed) for seed in range(8)), send("light", 999, 9))
            assert ("light", 999) in ended[:3]
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_low_priority_is_not_starved(tiny, layout):
    async def main():
        async with mesh_of(tiny(), costs=SLOW, max_sequences=2, ttft_target=0.2, **layout) as mesh:

            async def urgent(rng):
                while not low.done():
                    await answer(mesh, prompt(40, rng.random()), options(10))

            async def later():
                await asyncio.sleep(0.1)
                await answer(mesh, prompt(40, 0), options(50, priority=1))

            low = asyncio.create_task(later())
            async with asyncio.timeout(6):
                await asyncio.gather(low, *(urgent(random.Random(seed)) for seed in range(6)))

    run_simulation(main())


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(("tokens", "n"), [(1, 128), (1000, 1)])
def test_a_small_request_does_not_wait_for_a_step_of_seconds(tiny, layout, tokens, n):
    """A step with all the choices would take over 3 s, and one with a full chunk of the prompt over 6 s."""

    async def main():
        async with mesh_of(
            tiny(), costs=Costs(step=0.05, token=0.025), transfer_timeout=60, **layout
        ) as mesh:
            large = asyncio.create_task(answer(mesh, prompt(tokens, 0), options(100, n=n)))
            for seed in range(1, 5):
                await asyncio.sleep(2 + seed / 4)
                assert await seconds_for(answer(mesh, prompt(4, seed), options(2))) < 2.5
            assert not large.done()
            large.cancel()

    run_simulation(main())


def test_a_long_prompt_is_not_starved_by_short_ones(tiny):
    async def main():
        async with mesh_of(tiny(), costs=SLOW, prefill=0, ttft_target=0.2) as mesh:

            async def short(rng):
                while not long.done():
                    await answer(mesh, prompt(100, rng.random()), options(1))

            long = asyncio.create_task(answer(mesh, prompt(900, 0), options(1)))
            async with asyncio.timeout(8):
                await asyncio.gather(long, *(short(random.Random(seed)) for seed in range(4)))

    run_simulation(main())


async def refusal(request):
    with pytest.raises(KvbatonError) as caught:
        await request
    assert caught.value.code is Code.RESOURCE_EXHAUSTED
    return caught.value


def test_a_key_at_its_limit_on_requests_is_refused_and_a_batch_counts_once(tiny):
    async def main():
        async with mesh_of(tiny(), api_key=KEYS, key_max_requests=(2, 0)) as mesh:
            batch = [answer(mesh, [token], options(100, batch_id="b")) for token in range(5)]
            answering = asyncio.gather(*batch, answer(mesh, [9], options(100)))
            await asyncio.sleep(0.02)
            assert "may have 2 requests" in (await refusal(answer(mesh, [1], options(1)))).message
            await asyncio.gather(*(answer(mesh, [1], options(9), key="light") for _ in range(9)), answering)
            assert await answer(mesh, [1], options(1))

    run_simulation(main())


def test_a_key_over_its_tokens_is_told_how_long_to_wait(tiny):
    async def main():
        async with mesh_of(tiny(), api_key=KEYS, key_tokens_per_minute=(600,)) as mesh:
            await answer(mesh, prompt(600, 0), options(50))
            assert (await refusal(answer(mesh, [1], options(1)))).retry_after == 5
            assert await answer(mesh, [1], options(1), key="light")
            await asyncio.sleep(4)
            assert (await refusal(answer(mesh, [1], options(1)))).retry_after == 1
            await asyncio.sleep(1)
            assert await answer(mesh, [1], options(1))

    run_simulation(main())


def test_a_key_at_its_limits_keeps_its_streams_through_the_loss_of_a_router(tiny):
    async def main():
        async with mesh_of(tiny(), routers=2, key_max_requests=(1,), key_tokens_per_minute=(99,)) as mesh:
            answering = asyncio.create_task(answer(mesh, prompt(500, 0), options(200)))
            for router in mesh.routers:
                await asyncio.sleep(0.2)
                assert router.router.manager.requests
                router.kill()
            assert len((await answering)[0].token_ids) == 200

    run_simulation(main())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_that_does_not_fit_yet_lets_small_ones_pass_and_is_not_starved(tiny, layout):
    async def main():
        async with mesh_of(tiny(), kv_blocks=64, **layout) as mesh:
            stream = asyncio.create_task(answer(mesh, prompt(300, 0), options(300)))
            await asyncio.sleep(0.1)
            long = asyncio.create_task(answer(mesh, prompt(800, 1), options(2)))

            async def small(rng):
                await asyncio.sleep(0.05 * rng.random())
                while not long.done():
                    seconds = await seconds_for(answer(mesh, prompt(30, rng.random()), options(9)))
                    assert seconds < 0.1 or stream.done()

            async with asyncio.timeout(4):
                await asyncio.gather(stream, long, *(small(random.Random(seed)) for seed in range(3)))

    run_simulation(main())


def test_overdue_large_prompts_run_together_although_small_ones_keep_coming(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=0, kv_blocks=128, ttft_target=0.02) as mesh:
            scheduler, at_once = mesh.decode[0].role.scheduler, []

            async def small(rng):
                await asyncio.sleep(0.1 * rng.random())
                while not at_once or not large.done():
                    await answer(mesh, prompt(100, rng.random()), options(10))

            smalls = asyncio.gather(*(small(random.Random(seed)) for seed in range(24)))
            await asyncio.sleep(0.3)
            large = asyncio.gather(*(answer(mesh, prompt(500, seed), options(60)) for seed in range(9)))
            while not large.done():
                at_once.append(sum(len(s.tokens) >= 500 for s in scheduler.running))
                await asyncio.sleep(0.01)
            await smalls
            assert max(at_once) in (3, 4)  # three fit with their answers, and a fourth fits at first

    run_simulation(main())


@pytest.mark.parametrize("batch", ["b", None])
@pytest.mark.slow
def test_many_prompts_of_many_choices_are_forked_a_few_at_a_time(tiny, batch):
    async def main():
        async with mesh_of(tiny(), remote_prefill="always", max_queue=9999) as mesh:
            many = [answer(mesh, prompt(20, seed), options(4, n=128, batch_id=batch)) for seed in range(9)]
            answering, scheduler = asyncio.gather(*many), mesh.decode[0].role.scheduler
            while not answering.done():
                assert await seconds_for(answer(mesh, [1], options(2, n=2))) < 0.2
                assert len(scheduler.waiting) < 256
            await answering

    run_simulation(main())
