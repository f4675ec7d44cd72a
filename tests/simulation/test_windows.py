"""A layer with a sliding window keeps and moves only that window, and cached prefixes are still found."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.common.block_hash import block_keys, resumable_blocks
from kvbaton.common.model.cache import CacheSpec, KeepAll, KeepWindow, LayerCache
from kvbaton.engine.worker.disk_tier import WRITE_DELAY_SECONDS
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.ranks import Costs
from tests.support.mesh import fresh_prompt
from tests.support.simulation import answer, assert_clean, mesh_of, total

COSTS = Costs(token=0.001, restart=0.02)
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "seed": 1}
WINDOW, WINDOWED_LAYERS, TOKEN_BYTES = 64, 4, 8  # and one layer that keeps all


@pytest.fixture
def simulate(tiny):
    def run(test, kind="gemma3", costs=COSTS, window=WINDOW, **layout):
        async def main():
            pattern = {"sliding_window_pattern": 5} if kind == "gemma3" else {}
            model = tiny(kind, sliding_window=window, **pattern)
            defaults = {"remote_prefill": "always", "max_batch_tokens": 32, "draft_tokens": 0}
            async with mesh_of(model, costs=costs, **defaults | layout) as mesh:
                await test(mesh)
                await assert_clean(mesh)

        run_simulation(main())

    return run


async def cached_tokens(mesh, prompt, **options):
    """It checks the answer against a computed one."""
    done = await mesh.client.generate(prompt, **OPTIONS | options)
    salt = str(random.Random(str(prompt)).random())
    assert done.choices == await answer(mesh, prompt, OPTIONS | options | {"cache_salt": salt})
    return done.usage.cached_tokens


@given(st.lists(st.sampled_from([0, 1, 3, 4, 9]), min_size=1, max_size=3), st.randoms())
def test_a_hit_is_the_longest_prefix_after_which_every_layer_has_what_it_reads(windows, rng):
    keeps = [KeepWindow(window) if window else KeepAll() for window in windows]
    spec, hashes = (
        CacheSpec.of(dict(enumerate(LayerCache(1, 1, each) for each in keeps))),
        [b"%d" % i for i in range(10)],
    )
    keys = {part: list(block_keys(part, hashes)) for part in spec.parts}
    cached = {key for part in spec.parts for key in keys[part] if rng.random() < 0.85}

    def can_resume(count):
        reads = ((part, i) for part in spec.parts for i in range(part.first_needed(2 * count), 2 * count))
        return all(keys[part][position // 2] in cached for part, position in reads)

    assert resumable_blocks(spec, hashes, cached, 2) == max(filter(can_resume, range(11)))


def test_a_long_prompt_holds_and_hands_off_only_the_window_of_a_windowed_layer(simulate):
    async def test(mesh):
        pools, most = [group.role.scheduler.kv.pool for group in mesh.groups], 0

        def watch():
            nonlocal most
            most = max(most, *(pool.in_use for pool in pools))

        mesh.network.after_delivery = watch
        await answer(mesh, fresh_prompt(4000), OPTIONS)
        assert 4000 // 16 < most <= 4048 // 16 + WINDOWED_LAYERS * ((WINDOW + 32) // 16 + 2)
        received = mesh.decode[0].role.engine.load_meter.kv_bytes_received
        assert received == TOKEN_BYTES * (4000 + WINDOWED_LAYERS * (WINDOW + 16))
        assert total(mesh.decode, "computed_tokens") == 39

    simulate(test, kv_blocks=60)  # 960 tokens, if every layer kept all


def test_a_model_with_only_windows_serves_its_whole_context_from_a_small_pool(simulate):
    async def test(mesh):
        assert await cached_tokens(mesh, fresh_prompt(5000), n=3) == 0

    simulate(test, "mistral", kv_blocks=8)


@pytest.mark.parametrize("kind", ["gemma3", "mistral"])
def test_prompts_that_share_only_a_beginning_hit_the_cache(simulate, kind):
    async def test(mesh):
        shared = fresh_prompt(400)
        assert [await cached_tokens(mesh, shared + fresh_prompt(300)) for _ in range(2)] == [0, 400]

    simulate(test, kind)


def test_a_decode_group_pulls_a_shared_beginning_once(simulate):
    async def test(mesh):
        shared, meter = fresh_prompt(400), mesh.decode[0].role.engine.load_meter
        await answer(mesh, shared + fresh_prompt(400), OPTIONS)
        before = meter.kv_bytes_received
        await answer(mesh, shared + fresh_prompt(400), OPTIONS)
        assert meter.kv_bytes_received - before == TOKEN_BYTES * (400 + WINDOWED_LAYERS * (WINDOW + 16))

    simulate(test)


def test_choices_share_the_handed_off_prompt(simulate):
    async def test(mesh):
        await answer(mesh, fresh_prompt(1000), OPTIONS | {"n": 4})
        assert total(mesh.decode, "computed_tokens") == 4 * 39 + 3 * (1000 % 16)

    simulate(test)


@pytest.mark.parametrize(
    "layout", [{}, {"prefill_block_size": 48}, {"decode_block_size": 80, "prefill_pp": 2}]
)
def test_a_later_turn_pulls_only_the_window_of_the_last_answer(simulate, layout):
    async def test(mesh):
        (first,) = await answer(mesh, prompt := fresh_prompt(160), OPTIONS | {"max_tokens": 650})
        await asyncio.sleep(0.01)
        assert await cached_tokens(mesh, prompt + first.token_ids + fresh_prompt(50)) == 800
        tokens, size = (
            total(mesh.prefill, f"cache_hit_{unit}", source="peer") for unit in ("tokens", "bytes")
        )
        assert tokens + WINDOWED_LAYERS * WINDOW <= size / TOKEN_BYTES <= tokens + WINDOWED_LAYERS * 80

    simulate(test, **layout)


def test_the_disk_has_the_ends_of_prompts_and_the_beginnings_that_they_shared(simulate, tmp_path):
    async def restart(mesh):
        await asyncio.sleep(WRITE_DELAY_SECONDS + 0.2)
        written = total(mesh.groups, "disk_written_bytes")
        for group in mesh.groups:
            group.kill()
        await assert_clean(mesh)
        return written

    async def test(mesh):
        shared, short = fresh_prompt(800), {"max_tokens": 1}
        await answer(mesh, prompt := shared + fresh_prompt(800), OPTIONS | short)
        assert await restart(mesh) == TOKEN_BYTES * (1600 + WINDOWED_LAYERS * 2 * WINDOW)
        assert await cached_tokens(mesh, prompt[:-50] + fresh_prompt(50)) == 1536
        assert total(mesh.groups, "cache_hit_bytes", source="disk") == TOKEN_BYTES * (
            1536 + WINDOWED_LAYERS * WINDOW
        )
        assert [await cached_tokens(mesh, shared + fresh_prompt(800), **short) for _ in range(2)] == [0, 800]
        await restart(mesh)
        assert await cached_tokens(mesh, shared + fresh_prompt(800)) == 800

    simulate(test, prefill=0, kv_disk=str(tmp_path))


@pytest.mark.parametrize("kind", ["gemma3", "mistral"])
def test_a_draft_model_changes_no_token_as_a_sequence_outgrows_the_window(simulate, tiny, kind):
    answers, prompt = [], fresh_prompt(20)

    async def test(mesh):
        answers.append(await answer(mesh, prompt, OPTIONS | {"max_tokens": 200}))
        answers.append(total(mesh.decode, "accepted_tokens") > 0)

    simulate(test, kind)
    simulate(test, kind, Costs(), draft_model=str(tiny(kind)), draft_tokens=4)
    assert answers == [answers[0], False, answers[0], True]


@pytest.mark.parametrize("blocks", [14, 18])
def test_long_prompts_that_begin_in_one_window_never_wait_for_each_others_pages(simulate, blocks):
    """Each will need a window of its own, and none can be preempted during its hand-off."""

    async def test(mesh):
        await answer(mesh, (shared := fresh_prompt(128)) + [0], OPTIONS | {"max_tokens": 1})
        async with asyncio.timeout(20):
            hits = await asyncio.gather(*(cached_tokens(mesh, shared + fresh_prompt(200)) for _ in range(3)))
        assert 128 in hits

    simulate(test, "mistral", window=128, prefill_kv_blocks=blocks, max_batch_tokens=16)


def test_a_hand_off_offers_none_of_the_kv_that_a_pull_from_a_peer_skipped(simulate):
    async def test(mesh):
        (first,) = await answer(mesh, prompt := fresh_prompt(20), OPTIONS | {"max_tokens": 300})
        await asyncio.sleep(0.01)
        offered, leases = set(), mesh.prefill[0].role.transfers.leases.hand_offs
        mesh.network.after_delivery = lambda: offered.update(lease.starts[1] for lease in leases.values())
        await answer(mesh, (prompt + first.token_ids)[:305], OPTIONS)
        assert total(mesh.prefill, "cache_hit_tokens", source="peer") == 304
        assert offered == {304 - WINDOW}

    simulate(test, prefill_block_size=80)
