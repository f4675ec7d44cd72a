"""A prefix that any group has cached is pulled, not computed again."""

import asyncio

import pytest

from kvbaton.engine.core import load_meter
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.mesh import wait_until
from kvbaton.simulation.ranks import Costs
from tests.support.mesh import fresh_prompt
from tests.support.simulation import answer, assert_clean, mesh_of, total

COSTS = Costs(token=0.001, restart=0.02)
OPTIONS = {"max_tokens": 100, "ignore_eos": True, "seed": 1}


async def first_turn(mesh, **options):
    """The next turn's prompt. Only a decode group has the KV of the answer in it."""
    prompt = fresh_prompt(100)
    (choice,) = await answer(mesh, prompt, OPTIONS | options)
    await asyncio.sleep(0.01)
    return prompt + choice.token_ids + fresh_prompt(50)


@pytest.mark.parametrize(
    ("layout", "cached"),
    [
        ({}, 192),
        ({"prefill": 2, "decode": 2}, 192),
        ({"prefill_block_size": 48, "decode_block_size": 80}, 160),
        ({"prefill_block_size": 128, "prefill_pp": 2}, 192),
    ],
)
def test_a_later_turn_computes_only_what_is_new(tiny, layout, cached):
    async def main():
        async with mesh_of(tiny(), costs=COSTS, **layout) as mesh:
            prompt, before = await first_turn(mesh), total(mesh.prefill, "computed_tokens")
            done = await mesh.client.generate(prompt, **OPTIONS)
            assert done.usage.cached_tokens == cached
            assert total(mesh.prefill, "computed_tokens") - before == len(prompt) - cached
            tokens, size = (total(mesh.prefill, f"cache_hit_{u}", source="peer") for u in ("tokens", "bytes"))
            assert size == 8 * tokens > 0
            assert done.choices == await answer(mesh, prompt, OPTIONS | {"cache_salt": "computed"})
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.parametrize("other", [{"cache_salt": "other"}, {"echo": True, "logprobs": True}])
def test_another_salt_or_a_scored_prompt_pulls_nothing(tiny, other):
    async def main():
        async with mesh_of(tiny(), costs=COSTS) as mesh:
            done = await mesh.client.generate(await first_turn(mesh), **OPTIONS | other)
            assert (done.usage.cached_tokens, total(mesh.groups, "cache_hit_tokens", source="peer")) == (0, 0)
            await assert_clean(mesh)

    run_simulation(main())


def test_a_prefix_that_many_want_is_pulled_once(tiny):
    async def main():
        async with mesh_of(tiny(), costs=COSTS, remote_prefill="always") as mesh:
            prompt = await first_turn(mesh)
            await asyncio.gather(*(answer(mesh, prompt + fresh_prompt(30), OPTIONS) for _ in range(6)))
            assert total(mesh.prefill, "cache_hit_tokens", source="peer") == 96
            await assert_clean(mesh)

    run_simulation(main())


def test_another_group_at_the_sources_address_serves_nothing(tiny):
    async def main():
        async with mesh_of(tiny(), costs=COSTS) as mesh:
            prompt = await first_turn(mesh)
            mesh.decode[0].role.transfers.leases._group_id = "restarted with other weights"
            assert (await mesh.client.generate(prompt, **OPTIONS)).usage.cached_tokens == 96
            assert total(mesh.prefill, "peer_misses") == 1
            await assert_clean(mesh)

    run_simulation(main())


def test_a_group_stops_pulling_once_it_has_measured_that_computing_is_sooner(tiny):
    async def main():
        async with mesh_of(tiny(), costs=Costs(token=0.0002, transfer_token=0.0004)) as mesh:
            pulled = []
            for _ in range(2):
                await answer(mesh, await first_turn(mesh), OPTIONS)
                pulled.append(total(mesh.prefill, "cache_hit_tokens", source="peer"))
            assert pulled == [96, 96]

    run_simulation(main())


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_draining_groups_stream_takes_its_kv_along(tiny, prefill):
    options = OPTIONS | {"max_tokens": 600}

    async def main():
        async with mesh_of(tiny(), costs=COSTS, prefill=prefill, decode=2) as mesh:
            answering = asyncio.create_task(answer(mesh, prompt := fresh_prompt(200), options))
            await wait_until(lambda: total(mesh.decode, "sampled_tokens") > 300)
            leaving, staying = sorted(mesh.decode, key=lambda group: -len(group.role.requests))
            others = [*mesh.prefill, staying]
            left = 600 - total(mesh.groups, "sampled_tokens")
            before = total(others, "computed_tokens")
            leaving.drain()
            choices = await answering
            assert total(others, "computed_tokens") - before <= left + 16
            assert choices == await answer(mesh, prompt, options | {"cache_salt": "undisturbed"})
            await assert_clean(mesh)

    run_simulation(main())


@pytest.mark.slow
@pytest.mark.parametrize("end", ["source", "puller"])
@pytest.mark.parametrize(
    "fault", [lambda g: g.kill(), lambda g: g.drain(), lambda g: g.pause(0.15), lambda g: g.pause(1.2)]
)
def test_a_fault_at_either_end_after_any_message_changes_no_answer(tiny, monkeypatch, end, fault):
    monkeypatch.setattr(load_meter, "PULL_MEMORY_SECONDS", 0)  # or it would stop pulling after a timeout
    short = OPTIONS | {"max_tokens": 2}

    async def main():
        async with mesh_of(tiny(), costs=COSTS, remote_prefill="always") as mesh:
            (victim,), struck_in_a_pull = mesh.decode if end == "source" else mesh.prefill, 0

            def count_down():
                nonlocal messages_left, struck_in_a_pull
                if (messages_left := messages_left - 1) == -1:
                    struck_in_a_pull += len(mesh.decode[0].role.transfers.leases)
                    fault(victim)

            for number in range(26):
                prompt = await first_turn(mesh, max_tokens=40)
                expected = await answer(mesh, prompt, short | {"cache_salt": "computed"})
                messages_left, mesh.network.after_delivery = number, count_down
                assert await answer(mesh, prompt, short) == expected
                mesh.network.after_delivery = None
                await assert_clean(mesh)
            assert struck_in_a_pull >= 3

    run_simulation(main())
