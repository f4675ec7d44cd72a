"""The disk tier, with real files. Wrong KV from a file would change the fake model's answer."""

import asyncio
import random
from dataclasses import replace

import pytest

from kvbaton.common.credentials import Authenticator
from kvbaton.common.settings import ServeSettings
from kvbaton.engine.kv.disk_files import SUBFOLDER
from kvbaton.engine.worker.disk_tier import PAUSE_SECONDS, WRITE_DELAY_SECONDS, disk_key
from kvbaton.protos.v1.rank_pb2 import DiskTask
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.ranks import Costs
from tests.support.mesh import fresh_prompt
from tests.support.simulation import answer, assert_clean, mesh_of, total

COSTS = Costs(token=0.001, restart=0.02)
OPTIONS = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
WRITTEN = WRITE_DELAY_SECONDS + 0.2  # seconds after an answer, when its blocks are on disk


@pytest.fixture
def simulate(tiny, tmp_path):
    """simulate(test, **layout) runs `await test(mesh)` on a mesh with a disk, which must end clean."""

    def run(test, costs=COSTS, **layout):
        async def main():
            async with mesh_of(tiny(), costs=costs, kv_disk=str(tmp_path), **layout) as mesh:
                await test(mesh)
                await assert_clean(mesh)

        run_simulation(main())

    return run


def files_in(folder):
    return sorted(path for path in (folder / SUBFOLDER).iterdir() if path.name != "usage")


async def restart(mesh):
    await asyncio.sleep(WRITTEN)
    for group in mesh.groups:
        group.kill()
    await assert_clean(mesh)


async def cached_tokens(mesh, prompt, expected, **options):
    done = await mesh.client.generate(prompt, **OPTIONS | options)
    assert done.choices == expected
    return done.usage.cached_tokens


def intercept(group, kind, before):
    """Awaits `before()` ahead of each such task."""

    async def use_disk(task):
        if task.kind == kind:
            await before()
        return await real(task)

    real, group.ranks.use_disk = group.ranks.use_disk, use_disk


@pytest.mark.parametrize("layout", [{}, {"prefill": 0}, {"prefill": 2, "decode": 2}, {"block_size": 48}])
def test_a_prompt_and_its_answer_outlive_a_restart_of_every_group(simulate, layout):
    async def test(mesh):
        (first,) = await answer(mesh, prompt := fresh_prompt(1100), OPTIONS | {"max_tokens": 110})
        prompt += first.token_ids + fresh_prompt(40)
        await restart(mesh)
        expected = await answer(mesh, prompt, OPTIONS | {"cache_salt": "computed"})
        assert await cached_tokens(mesh, prompt, expected) == 1200
        assert total(mesh.groups, "cache_hit_bytes", source="disk") == 8 * 1200

    simulate(test, **layout)


def test_an_evicted_prefix_is_loaded_once_for_all_that_want_it(simulate):
    async def test(mesh):
        prompts = [fresh_prompt(200) for _ in range(8)]
        answers = [await answer(mesh, prompt, OPTIONS) for prompt in prompts]
        hits = await asyncio.gather(*(cached_tokens(mesh, prompts[0], answers[0]) for _ in range(3)))
        assert (hits, total(mesh.groups, "cache_hit_tokens", source="disk")) == ([192] * 3, 192)

    simulate(test, kv_blocks=48, remote_prefill="always")


def test_a_prefix_that_is_evicted_while_its_request_waits_comes_from_the_disk(simulate):
    async def test(mesh):
        expected = await answer(mesh, prompt := fresh_prompt(200), OPTIONS)
        await asyncio.sleep(WRITTEN)
        long_answer = asyncio.create_task(answer(mesh, fresh_prompt(20), OPTIONS | {"max_tokens": 300}))
        await asyncio.sleep(0.05)
        assert await cached_tokens(mesh, prompt, expected) == 192
        assert total(mesh.groups, "cache_hit_tokens", source="disk") > 150
        await long_answer

    simulate(test, prefill=0, kv_blocks=20, max_sequences=1, draft_tokens=0)


def test_the_disk_makes_up_for_a_peer_that_fails(simulate):
    async def test(mesh):
        expected = await answer(mesh, prompt := fresh_prompt(200), OPTIONS)
        await asyncio.sleep(WRITTEN)
        mesh.prefill[0].kill()
        await assert_clean(mesh)
        mesh.decode[0].role.transfers.leases._group_id = "another"
        assert await cached_tokens(mesh, prompt, expected) == 192
        assert total(mesh.groups, "peer_misses") == 1

    simulate(test, remote_prefill="always")


def test_a_disk_that_keeps_losing_to_computing_is_left_alone(simulate):
    async def test(mesh):
        prompts = [fresh_prompt(100) for _ in range(5)]
        answers = [await answer(mesh, prompt, OPTIONS) for prompt in prompts]
        await restart(mesh)
        intercept(mesh.decode[0], DiskTask.KIND_LOAD, lambda: asyncio.sleep(0.35))
        hits = [await cached_tokens(mesh, *each) for each in zip(prompts, answers, strict=True)]
        assert hits == [96, 96, 96, 0, 0]

    simulate(test, prefill=0)


@pytest.mark.parametrize("shared", [False, True])
def test_cached_kv_is_its_keys_alone_in_pools_at_peers_and_on_disk(simulate, shared):
    async def test(mesh):
        async def cached(key, prompt, **options):
            return (await mesh.client.with_key(key).generate(prompt, **OPTIONS | options)).usage.cached_tokens

        (first,) = await answer(mesh, prompt := fresh_prompt(100), OPTIONS | {"max_tokens": 100}, key="a")
        longer = prompt + first.token_ids + fresh_prompt(50)  # only the decode group has the answer's KV
        assert await cached("b", longer) == 192 * shared
        assert bool(total(mesh.groups, "cache_hit_tokens", source="peer")) is shared
        await restart(mesh)
        assert [await cached(key, prompt) for key in "ac"] == [96, 96 * shared]
        tenant = Authenticator(["a"], "").tenants["a"]
        assert [await cached("d", prompt, cache_salt=salt) for salt in (tenant, f"{tenant}/")] == [0, 0]

    simulate(test, api_key=("a", "b", "c", "d"), share_cache_across_keys=shared)


def test_no_salt_adapter_or_model_reads_anothers(simulate):
    async def test(mesh):
        async def hits_after_loading(weights, adapter, **options):
            for group in mesh.groups:
                group.weights, group.adapters = weights, {"a": adapter}
            await restart(mesh)
            return (await mesh.client.generate(prompt, **OPTIONS | options)).usage.cached_tokens

        prompt = fresh_prompt(100)
        for expected in (0, 96):
            assert await hits_after_loading("old", "1") == expected
            assert await hits_after_loading("new", "1") == expected
            assert await hits_after_loading("old", "1", cache_salt="other") == expected
            assert await hits_after_loading("old", "1", model="a") == expected
            assert await hits_after_loading("old", "2", model="a") == expected
        assert await hits_after_loading("old", "1", echo=True, logprobs=True) == 0

    simulate(test)


def test_whatever_changes_the_bits_of_kv_changes_the_key():
    changes = [{"dtype": "x"}, {"kv_dtype": "x"}, {"tp": 2}, {"block_size": 32}, {"device": "x"}]
    changes += [{}, {"expert_parallel": True}, {"kernels": "x"}, {"fingerprint": {"quantization": "x"}}]
    keys = {disk_key(GroupInfo(**each), None) for each in changes}
    unlike = [{"prefill_tp": 2}, {"prefill_device": "cuda"}, {"tp": 2, "prefill_expert_parallel": True}]
    for layout in [{}, *unlike, {"prefill": 0, "prefill_tp": 4}]:
        salt = ServeSettings.without_env(model="", **layout).pool_settings("decode")["kv_disk_salt"]
        keys.add(disk_key(GroupInfo(), salt))
    assert len(keys) == len(changes) + len(unlike)
    assert disk_key(GroupInfo(id="x", role="ROLE_DECODE", kv_blocks_total=9), None) in keys


@pytest.mark.parametrize("count", [1, 5, 13])
@pytest.mark.parametrize(
    "damage",
    [lambda data: bytes([data[0] ^ 1]) + data[1:], lambda data: data[:-1] + b"x" + b"y", lambda _: b""],
)
def test_damaged_files_cost_one_recompute(simulate, tmp_path, count, damage):
    async def test(mesh):
        expected = await answer(mesh, prompt := fresh_prompt(210), OPTIONS | (two := {"max_tokens": 2}))
        await restart(mesh)
        for path in random.Random(0).sample(files_in(tmp_path), count):
            path.write_bytes(damage(path.read_bytes()))
        assert await cached_tokens(mesh, prompt, expected, **two) <= 208 - 16 * count
        assert total(mesh.groups, "disk_faults", fault="corrupt") == 1
        await restart(mesh)
        assert await cached_tokens(mesh, prompt, expected, **two) == 208

    simulate(test)


def test_files_that_vanish_after_the_look_up_are_computed(simulate, tmp_path):
    async def delete_all():
        for path in files_in(tmp_path):
            path.unlink()

    async def test(mesh):
        expected = await answer(mesh, prompt := fresh_prompt(200), OPTIONS)
        await restart(mesh)
        intercept(mesh.prefill[0], DiskTask.KIND_LOAD, delete_all)
        assert await cached_tokens(mesh, prompt, expected) == 0
        assert total(mesh.groups, "disk_faults", fault="missing") == 1

    simulate(test)


@pytest.mark.parametrize("kind", [DiskTask.KIND_FIND, DiskTask.KIND_LOAD])
def test_a_disk_that_hangs_delays_one_request_by_a_second_and_is_tried_again_later(simulate, kind):
    async def test(mesh):
        clock, prompts = asyncio.get_running_loop().time, [fresh_prompt(200) for _ in range(3)]
        answers = [await answer(mesh, prompt, OPTIONS) for prompt in prompts]
        await restart(mesh)
        intercept(mesh.prefill[0], kind, (recovered := asyncio.Event()).wait)
        for prompt, expected, most in zip(prompts, answers, [1.5, 0.5], strict=False):
            started = clock()
            assert (await cached_tokens(mesh, prompt, expected), clock() - started < most) == (0, True)
        assert total(mesh.groups, "disk_faults", fault="slow") == 1
        recovered.set()
        await asyncio.sleep(PAUSE_SECONDS)
        assert await cached_tokens(mesh, prompts[2], answers[2]) == 192

    simulate(test)


def test_slow_writes_hold_no_block_and_never_store_one_that_was_reused(simulate):
    async def test(mesh):
        (group,), prompts = mesh.decode, [fresh_prompt(100) for _ in range(20)]
        intercept(group, DiskTask.KIND_COPY, lambda: asyncio.sleep(0.2))
        answers = []
        for prompt in prompts:
            answers.append(await answer(mesh, prompt, OPTIONS))
            assert group.role.scheduler.kv.pool.in_use == 0
        assert total([group], "disk_skipped_blocks") > 0
        await restart(mesh)
        hits = [await cached_tokens(mesh, *each) for each in zip(prompts, answers, strict=True)]
        assert 0 < sum(hits) < 20 * 96

    simulate(test, prefill=0, kv_blocks=16)


def test_a_disk_that_cannot_be_written_costs_only_a_metric(simulate, tmp_path):
    async def test(mesh):
        (tmp_path / SUBFOLDER / "partial").mkdir()
        expected = await answer(mesh, prompt := fresh_prompt(100), OPTIONS)
        await asyncio.sleep(WRITTEN)
        assert total(mesh.groups, "disk_faults", fault="error") > 0
        await restart(mesh)
        assert await cached_tokens(mesh, prompt, expected) == 0

    simulate(test)


def test_a_draining_group_finishes_its_writes(simulate, tmp_path):
    async def test(mesh):
        intercept(mesh.decode[0], DiskTask.KIND_WRITE, lambda: asyncio.sleep(2))
        await answer(mesh, fresh_prompt(100), OPTIONS)
        mesh.decode[0].drain()
        await assert_clean(mesh)
        assert len(files_in(tmp_path)) == 7

    simulate(test, prefill=0)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "drain", "leave"])
def test_a_fault_at_any_moment_of_a_load_or_a_write_changes_no_answer(simulate, fault):
    async def test(mesh):
        for seconds in (start + step / 100 for start in (0, WRITE_DELAY_SECONDS) for step in range(20)):
            history = fresh_prompt(100)
            expected = await answer(mesh, prompt := history + fresh_prompt(40), OPTIONS | {"cache_salt": "-"})
            await answer(mesh, history, OPTIONS)
            await restart(mesh)
            answering = asyncio.create_task(answer(mesh, prompt, OPTIONS))
            await asyncio.sleep(seconds)
            if fault == "leave":
                answering.cancel()
            else:
                getattr(mesh.prefill[0], fault)()
                assert await answering == expected
            await assert_clean(mesh)
            await restart(mesh)
            assert await cached_tokens(mesh, prompt, expected) >= 96

    simulate(test, replace(COSTS, disk_task=0.01), remote_prefill="always")
