"""Recovery in cases that the random histories do not make: other weights, cancellation, a faulty request."""

import asyncio

import pytest

from kvbaton import Code, KvbatonError
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.mesh import wait_until
from kvbaton.simulation.ranks import Costs
from tests.support.mesh import fresh_prompt
from tests.support.simulation import answer, assert_clean, mesh_of, total

LONG = {"max_tokens": 200, "ignore_eos": True, "seed": 1}


def running(mesh):
    return [len(group.role.requests) if group.is_up else 0 for group in mesh.decode]


async def restart_with_new_weights(mesh, group):
    group.weights = "new"
    group.kill()
    await wait_until(mesh.is_whole)


def test_a_stream_moves_only_to_groups_with_its_weights(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=0, decode=3) as mesh:
            draining, dying, updated = mesh.decode
            old = await answer(mesh, [1], LONG)
            await restart_with_new_weights(mesh, updated)
            answers = asyncio.gather(*(answer(mesh, [1], LONG) for _ in range(3)))
            await asyncio.sleep(0.02)
            assert running(mesh) == [1, 1, 1]
            await restart_with_new_weights(mesh, dying)
            assert running(mesh) == [2, 0, 1]
            draining.drain()  # no other group has its weights, so it finishes both streams
            assert sorted(choices == old for choices in await answers) == [False, True, True]
            await assert_clean(mesh)
            assert draining.starts == 2

    run_simulation(main())


def test_a_stream_waits_a_bounded_time_for_a_group_with_its_weights(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=0, recovery_timeout=5) as mesh:
            answering = asyncio.create_task(answer(mesh, [1], LONG))
            await asyncio.sleep(0.02)
            await restart_with_new_weights(mesh, mesh.decode[0])
            assert not (await asyncio.wait([answering], timeout=4))[0]
            with pytest.raises(
                KvbatonError, match="201 tokens and the request's weights came in 5 s"
            ) as caught:
                await answering
            assert caught.value.code is Code.UNAVAILABLE
            await assert_clean(mesh)

    run_simulation(main())


def test_a_request_is_cancelled_and_its_prefill_group_then_dies(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=2, remote_prefill="always") as mesh:
            answering = asyncio.create_task(answer(mesh, [1] * 2000, {"request_id": "a"}))
            await wait_until(lambda: any(group.role.transfers.leases for group in mesh.prefill))
            (holder,) = (group for group in mesh.prefill if group.role.transfers.leases)
            holder.pause(0.5)
            await mesh.client.cancel("a")
            holder.kill()
            with pytest.raises(KvbatonError, match="cancelled"):
                await answering
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.parametrize("layout", [{"prefill": 0}, {"prefill": 0, "pp": 2}, {"remote_prefill": "always"}])
def test_a_request_that_crashes_groups_fails_alone(tiny, layout):
    options = LONG | {"logit_bias": dict.fromkeys(b"abc", 100)}

    async def main():
        async with mesh_of(tiny(), decode=2, **layout) as mesh:
            expected = [await answer(mesh, [token], options) for token in (1, 2)]
            for group in mesh.groups:
                group.crashes_on = lambda step: 66 in step.batch.tokens
            bystanders = asyncio.gather(*(answer(mesh, [token], options) for token in (1, 2)))
            await asyncio.sleep(0.02)
            with pytest.raises(KvbatonError, match="crashed 2 groups that ran it alone") as caught:
                await answer(mesh, [66] * 4, options)
            assert (caught.value.code, await bystanders) == (Code.INTERNAL, expected)
            await assert_clean(mesh)
            assert sum(group.starts - 1 for group in mesh.groups) == 3

    run_simulation(main())


@pytest.mark.parametrize("lost", ["decode", "routers"])
def test_kv_that_a_lost_attempt_computed_is_not_reported_as_cached(tiny, lost):
    costs = Costs(token=0.001, restart=0.02)

    async def main():
        async with mesh_of(tiny(), costs=costs, decode=2, routers=2, remote_prefill="always") as mesh:
            answering = asyncio.create_task(mesh.client.generate(fresh_prompt(2000), **LONG))
            await wait_until(lambda: total(mesh.prefill, "computed_tokens") > 1000)
            (mesh.decode[running(mesh).index(1)] if lost == "decode" else mesh.routers[0]).kill()
            assert (await answering).usage.cached_tokens == 0
            assert total(mesh.prefill, "prefix_hit_tokens") > 1000

    run_simulation(main())
