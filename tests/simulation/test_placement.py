"""Which groups a request goes to, through the real router and schedulers."""

import asyncio
from dataclasses import replace

import pytest

from kvbaton.engine.core.load_meter import PULL_MEMORY_SECONDS
from kvbaton.protos.v1.types_pb2 import Load
from kvbaton.simulation.clock import run_simulation
from tests.support.mesh import fresh_prompt
from tests.support.simulation import COSTS, answer, assert_clean, mesh_of


def received(mesh):
    return [group.role.engine.load_meter.kv_bytes_received for group in mesh.decode]


def computed(group):
    return group.role.engine.metrics.registry.get_sample_value("kvbaton_computed_tokens_total")


def test_placement_over_several_groups_follows_cache_and_load(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=2, decode=2) as mesh:

            async def cached_tokens(prompt):
                return (await mesh.client.generate(prompt, max_tokens=2, ignore_eos=True)).usage.cached_tokens

            prompts = [fresh_prompt(320) for _ in range(3)]
            assert [await cached_tokens(prompt) for prompt in prompts] == [0, 0, 0]
            assert all(received(mesh))
            for prompt in [*prompts, *reversed(prompts)]:
                assert await cached_tokens(prompt + fresh_prompt(40)) == 320

            before = received(mesh)
            assert await cached_tokens(prompts[0]) == 304
            assert received(mesh) == before  # the decode group computed the few uncached tokens itself

            streams = [mesh.client.stream(prompts[0], ignore_eos=True) for _ in range(2)]
            for stream in streams:
                await anext(stream), await anext(stream)
            assert [len(group.role.requests) for group in mesh.decode] == [1, 1]
            for stream in streams:
                await stream.aclose()
            await assert_clean(mesh)

    run_simulation(main())


def test_a_prefill_group_that_reports_a_low_speed_gets_prompts_once_the_other_has_a_queue(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=2) as mesh:
            for group, speed in zip(mesh.prefill, (500, 10_000), strict=True):
                meter = group.role.engine.load_meter
                meter._predict = lambda speed=speed: Load(prompt_speed=speed)
            await asyncio.gather(*(answer(mesh, fresh_prompt(80), {"max_tokens": 2}) for _ in range(80)))
            assert 0 < computed(mesh.prefill[0]) < computed(mesh.prefill[1])

    run_simulation(main())


def test_a_decode_group_computes_prompts_while_their_kv_would_come_too_slowly(tiny):
    async def main():
        async with mesh_of(tiny(), costs=replace(COSTS, transfer_token=0.005), transfer_timeout=9) as mesh:
            handed_off = []
            for pause in (0, 0, PULL_MEMORY_SECONDS, 0):  # an idle group sends no load
                await asyncio.sleep(pause)
                await mesh.client.generate(fresh_prompt(300), max_tokens=2, ignore_eos=True)
                handed_off.append(computed(mesh.prefill[0]))
            assert handed_off == [300, 300, 300, 600]

    run_simulation(main())


def test_a_decode_group_computes_prompts_when_prefill_falls_behind(tiny):
    prompt, options = fresh_prompt(100), {"max_tokens": 5, "seed": 1, "ignore_eos": True}

    async def main():
        async with mesh_of(tiny(), ttft_target=0.001) as mesh:
            behind = asyncio.create_task(answer(mesh, fresh_prompt(8000), options))
            await asyncio.sleep(0.02)
            choices = await answer(mesh, prompt, options)
            assert not behind.done()
            await behind
            assert computed(mesh.prefill[0]) == 8000
            assert choices == await answer(mesh, prompt, options | {"cache_salt": "handed off"})
            assert computed(mesh.prefill[0]) == 8100

    run_simulation(main())


@pytest.mark.parametrize("prefill", [0, 1])
def test_prompts_that_arrive_together_compute_and_hold_their_common_prefix_once(tiny, prefill):
    async def main():
        layout = {"prefill": prefill, "max_batch_tokens": 256, "ttft_target": 0.05, "transfer_timeout": 9}
        async with mesh_of(tiny(), costs=replace(COSTS, transfer_token=0), **layout) as mesh:
            common = fresh_prompt(640)
            streams = [mesh.client.stream(common + fresh_prompt(20), ignore_eos=True) for _ in range(4)]
            for _ in range(3):
                await asyncio.gather(*map(anext, streams))
            running = mesh.decode[0].role.scheduler.running
            assert len({tuple(s.tables.pages[0, :40]) for s in running}) == 1 < len(running)
            assert sum(map(computed, mesh.groups)) < 640 + 4 * 20 + sum(s.num_output for s in running) + 5
            for stream in streams:
                await stream.aclose()
            await assert_clean(mesh)

    run_simulation(main())
