"""Recurrent state gives the same tokens whatever happens, and has snapshots where requests resume."""

import asyncio
import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from kvbaton.engine.core import batching
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.kv.states import SPARSE_TOKENS, Save
from kvbaton.engine.worker.disk_tier import WRITE_DELAY_SECONDS
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.ranks import STATE_PAGES, Costs
from tests.simulation.test_drafts import draft_counts
from tests.simulation.test_histories import random_fault, random_layout, run_history
from tests.support.mesh import fresh_prompt
from tests.support.native_ranks import use_native_kernels
from tests.support.simulation import COSTS, answer, assert_clean, mesh_of, total

SEEDS, HISTORIES_PER_SEED = int(os.environ.get("HISTORY_SEEDS", 4)), 25
AB = {"logit_bias": dict.fromkeys(b"ab", 100)}  # with so few tokens to choose from, drafts are often right
OPTIONS = [
    {},
    AB,
    AB | {"temperature": 0},
    AB | {"stop": ["abba"], "frequency_penalty": 0.1},
    AB | {"stop_token_ids": [ord("b")], "min_tokens": 7, "max_tokens": 22},
    {"regex": "(abc|abd){2,9}e"},
    {"echo": True},
    {"priority": -1},
]
PLAIN = {"max_tokens": 40, "ignore_eos": True, "seed": 1}
SLOW_TOKENS = Costs(token=0.001, restart=0.02)  # then even a short prefix is worth pulling


async def related_cases(model):
    """Requests and their undisturbed answers. Most continue an earlier one, or share a beginning with it."""
    rng, cases, texts = random.Random(0), [], [[]]
    async with mesh_of(model, prefill=0, pp=2, draft_tokens=0) as mesh:
        for salt in range(24):
            earlier = rng.choice([text for text in texts if len(text) < 70])
            prompt = earlier[: rng.choice([None, None, 20, 35])] + rng.choices(
                b"ab", k=rng.choice([1, 16, 27])
            )
            options = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.choice([1, 3, 22]), "seed": salt}
            options |= {"logprobs": True} | rng.choice(OPTIONS)
            choices = await answer(mesh, prompt, options | {"cache_salt": str(salt)})
            cases.append((prompt, options, choices))
            texts.append(prompt + choices[0].token_ids)
    return cases


async def histories(model, cases, seed, state_pages, **settings):
    rng = random.Random(seed)
    layout = random_layout(rng) | {
        "draft_tokens": [16, 2, 0][seed % 3],
        "decode_pp": 2 if seed % 4 == 3 else 1,
        "max_batch_tokens": rng.choice([7, 24, 64]),
    }
    layout |= {
        "prefill": rng.choice([1, 2]) if seed % 5 else 0,
        "kv_blocks": 8 + rng.choice([2, 3, 5, 30]) * state_pages,
    } | settings
    async with mesh_of(model, seed, SLOW_TOKENS if seed % 4 == 1 else COSTS, **layout) as mesh:
        for _ in range(HISTORIES_PER_SEED):
            some = rng.sample(cases, rng.choice([1, 2, 4]))
            faults = {
                rng.randrange(40 * len(some)): random_fault(mesh, rng)
                for _ in range(rng.choice([0, 0, 1, 2]))
            }
            await run_history(mesh, some, faults, "", rng.choice([None] * 5 + [2]))


@pytest.fixture
def events(monkeypatch):
    """Counts what the histories have gone through."""
    counts = Counter()

    def count(owner, method, kinds):
        def counted(self, *arguments):
            counts.update(kind for kind, happened in kinds(*arguments).items() if happened)
            return real(self, *arguments)

        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, counted)

    def of_chunk(chunk):
        s, held = chunk.sequence, chunk.sequence.tables.state
        if not held:
            return {}
        return {
            "hit": held.snapshots and held.borrowed and not s.num_output,
            "fork": held.borrowed and chunk.choices > (0,) and s.num_output == 1,
            "whole draft": held.borrowed and held.position > held.answer_start,
            "replay": s.num_to_replay,
            "overlap": chunk.pending_sample is not None,
        }

    count(Scheduler, "_mark_scheduled", of_chunk)
    count(Scheduler, "_preempt", lambda victim: {"preemption": True})
    count(Scheduler, "add_fetched", lambda s, _: {"hand-off" if s.request.is_handed_off else "pull": True})
    count(Scheduler, "finish_receiving", lambda s, received, *_: {"failover": received and s.num_output})
    return counts


@pytest.mark.parametrize(
    "kind", ["qwen3_5", *(pytest.param(k, marks=pytest.mark.slow) for k in ("granite4", "lfm2"))]
)
def test_no_history_changes_a_token_on_the_native_kernels(tiny, monkeypatch, events, kind):
    state_pages = use_native_kernels(monkeypatch, model := tiny(kind, num_hidden_layers=2))
    cases = run_simulation(related_cases(model))
    for seed in range(SEEDS):
        run_simulation(histories(model, cases, seed, state_pages))
    assert set(events) >= {
        "hit",
        "fork",
        "whole draft",
        "replay",
        "overlap",
        "preemption",
        "hand-off",
        "failover",
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4", "gpt_oss", "glm_moe_dsa"])
def test_nor_does_any_with_the_other_kinds_of_attention(tiny, monkeypatch, events, kind):
    use_native_kernels(monkeypatch, model := tiny(kind, **({"index_topk": 20} if "dsa" in kind else {})))
    cases = run_simulation(related_cases(model))
    for seed in range(SEEDS):
        run_simulation(histories(model, cases, seed, state_pages=1))
    assert set(events) >= {"preemption", "hand-off", "failover"}


@pytest.mark.slow
def test_no_history_changes_a_token_with_a_draft_model_or_a_disk(tiny, tmp_path, events):
    cases = run_simulation(related_cases(model := tiny("qwen3_5")))
    for seed in range(3 * SEEDS):
        extra = {"draft_model": str(model)} if seed % 2 else {"kv_disk": str(tmp_path / str(seed))}
        run_simulation(histories(model, cases, seed, STATE_PAGES, **extra))
    assert events["pull"]


@pytest.mark.slow
@pytest.mark.parametrize("shift", [-1, 1])
def test_the_histories_catch_a_snapshot_that_is_misplaced_by_one_token(tiny, monkeypatch, errors, shift):
    def misplaced(chunk):
        def move(save):
            is_snapshot = save.block not in (chunk.sequence.tables.state.own, chunk.state.after_draft)
            fits = chunk.start < save.position + shift <= chunk.stop
            return Save(save.position + shift, save.block) if is_snapshot and fits else save

        return replace(chunk, state=chunk.state._replace(saves=sorted(map(move, chunk.state.saves))))

    state_pages = use_native_kernels(monkeypatch, model := tiny("qwen3_5", num_hidden_layers=2))
    cases, real = run_simulation(related_cases(model)), batching._state_batch
    monkeypatch.setattr(
        batching, "_state_batch", lambda chunks, rows: real(list(map(misplaced, chunks)), rows)
    )
    with pytest.RaisesGroup(pytest.RaisesExc(AssertionError, match="an answer has changed")):
        for seed in range(SEEDS):
            run_simulation(histories(model, cases, seed, state_pages))
    errors.clear()


@pytest.fixture
def simulate(tiny):
    def run(test, costs=SLOW_TOKENS, **layout):
        async def main():
            defaults = {"remote_prefill": "always", "max_batch_tokens": 100, "draft_tokens": 0}
            async with mesh_of(tiny("qwen3_5"), costs=costs, **defaults | layout) as mesh:
                await test(mesh)
                await assert_clean(mesh)

        run_simulation(main())

    return run


async def cached_tokens(mesh, prompt, **options):
    """It checks the answer against a computed one."""
    done = await mesh.client.generate(prompt, **PLAIN | options)
    assert done.choices == await answer(mesh, prompt, PLAIN | options | {"cache_salt": str(fresh_prompt(9))})
    return done.usage.cached_tokens


def snapshots_in(group):
    return sum(len(block) == STATE_PAGES for block in group.role.scheduler.kv.pool.cached.values())


def test_a_hand_off_moves_the_state_at_the_exact_token(simulate):
    async def test(mesh):
        await answer(mesh, fresh_prompt(123), PLAIN)
        assert (total(mesh.prefill, "computed_tokens"), total(mesh.decode, "computed_tokens")) == (123, 39)

    simulate(test)


@pytest.mark.parametrize("layout", [{}, {"prefill": 0}])
def test_choices_share_the_prompt(simulate, layout):
    async def test(mesh):
        await answer(mesh, fresh_prompt(203), PLAIN | {"n": 4})
        assert total(mesh.groups, "computed_tokens") <= 203 + 4 * (203 % 16 + 39)

    simulate(test, **layout)


@pytest.mark.parametrize("layout", [{}, {"prefill": 0}, {"prefill": 2, "decode": 2}])
def test_a_prompt_resumes_at_the_end_of_an_earlier_answer(simulate, layout):
    async def test(mesh):
        (first,) = await answer(mesh, prompt := fresh_prompt(100), PLAIN | {"max_tokens": 150})
        assert sum(map(snapshots_in, mesh.groups)) == 2  # the stream has discarded its earlier ones
        assert await cached_tokens(mesh, prompt + first.token_ids + fresh_prompt(50)) == 240

    simulate(test, **layout)


def test_a_chat_resumes_after_its_last_message_although_the_template_drops_what_follows(simulate, tmp_path):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    opening = "{% if add_generation_prompt %}assistant:" + "(think)" * 5 + "{% endif %}"
    (template := tmp_path / "template.jinja").write_text(turns + opening)

    async def test(mesh):
        messages, history = [], 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"Question {turn}. " * 9})
            done = await mesh.client.generate(messages, **PLAIN)
            assert done.usage.cached_tokens >= history - history % 16
            history = done.usage.prompt_tokens - len("assistant:" + "(think)" * 5)
            messages.append({"role": "assistant", "content": "An answer."})

    simulate(test, chat_template=str(template))


def test_prompts_that_share_only_a_beginning_hit_from_the_third_on(simulate):
    async def test(mesh):
        shared = fresh_prompt(200)
        assert [await cached_tokens(mesh, shared + fresh_prompt(99)) for _ in range(4)] == [0, 0, 192, 192]

    simulate(test)


def test_a_long_prompt_leaves_sparse_snapshots(simulate):
    async def test(mesh):
        await answer(mesh, prompt := fresh_prompt(4 * SPARSE_TOKENS + 40), PLAIN)
        assert snapshots_in(mesh.prefill[0]) == 5
        assert await cached_tokens(mesh, prompt[: 3 * SPARSE_TOKENS + 99]) == 3 * SPARSE_TOKENS

    simulate(test)


def test_a_conversation_stays_cached_in_a_pool_that_other_prompts_pass_through(simulate):
    """Each turn computes some blocks again that are cached already, up to its predecessor's last token."""

    async def test(mesh):
        prompt = fresh_prompt(70)
        await answer(mesh, prompt, PLAIN)
        for _ in range(6):
            await answer(mesh, fresh_prompt(200), PLAIN)
            expected, prompt = (len(prompt) - 1) // 16 * 16, prompt + fresh_prompt(40)
            assert (await mesh.client.generate(prompt, **PLAIN)).usage.cached_tokens == expected

    simulate(test, prefill=0, kv_blocks=70)


def test_snapshots_outlive_a_restart_on_disk(simulate, tmp_path):
    async def test(mesh):
        (first,) = await answer(mesh, prompt := fresh_prompt(200), PLAIN | {"max_tokens": 115})
        await asyncio.sleep(WRITE_DELAY_SECONDS + 0.2)
        for group in mesh.groups:
            group.kill()
        await assert_clean(mesh)
        assert len(list(tmp_path.glob("*/*"))) == 314 // 16 + len([192, 256, 304]) + len(["usage"])
        assert await cached_tokens(mesh, prompt + first.token_ids + fresh_prompt(40)) == 304
        assert await cached_tokens(mesh, prompt + fresh_prompt(40)) == 192

    simulate(test, kv_disk=str(tmp_path))


def test_a_drained_stream_moves_with_its_last_snapshot(simulate):
    async def test(mesh):
        prompt, options = fresh_prompt(300), PLAIN | {"max_tokens": 200}
        expected = await answer(mesh, prompt, options | {"cache_salt": "other"})
        stream = asyncio.create_task(answer(mesh, prompt, options))
        await asyncio.sleep(0.6)
        busy, idle = sorted(mesh.decode, key=lambda group: not group.role.requests)
        before = total([idle], "computed_tokens")
        busy.drain()
        assert await stream == expected
        assert 0 < total([idle], "computed_tokens") - before < 200

    simulate(test, prefill=0, decode=2)


def test_a_hybrid_draft_model_guesses_from_the_right_state(simulate, tiny):
    async def test(mesh):
        await answer(mesh, fresh_prompt(100), PLAIN | {"max_tokens": 300})
        drafted, accepted = draft_counts(mesh)
        assert accepted > max(drafted / 3, 100)

    simulate(test, COSTS, draft_model=str(tiny("qwen3_5")), draft_tokens=4)


def test_a_prompts_snapshot_stays_while_its_long_answer_is_written(simulate):
    async def test(mesh):
        stream = asyncio.create_task(answer(mesh, prompt := fresh_prompt(100), PLAIN | {"max_tokens": 400}))
        while not stream.done():
            await answer(mesh, fresh_prompt(60), PLAIN)
        assert await cached_tokens(mesh, prompt + fresh_prompt(20)) == 96

    simulate(test, prefill=0, kv_blocks=60 + 8 * STATE_PAGES)


def test_a_snapshot_is_evicted_after_the_kv_that_follows_it(simulate):
    async def test(mesh):
        await answer(mesh, prompt := fresh_prompt(100), PLAIN | {"max_tokens": 140})
        await answer(mesh, fresh_prompt(200), PLAIN | {"max_tokens": 1})
        assert await cached_tokens(mesh, prompt + fresh_prompt(20)) == 96

    simulate(test, prefill=0, kv_blocks=22 + 3 * STATE_PAGES)


def test_sparse_snapshots_stay_while_a_conversation_goes_on_after_them(simulate):
    async def test(mesh):
        prompt = first = fresh_prompt(SPARSE_TOKENS + 50)
        for _ in range(12):
            await answer(mesh, prompt := prompt + fresh_prompt(20), PLAIN)
        assert await cached_tokens(mesh, first + fresh_prompt(20)) == SPARSE_TOKENS

    simulate(test, prefill=0, kv_blocks=45 + 8 * STATE_PAGES)


@pytest.mark.parametrize("layout", [{}, {"prefill": 0}])
@pytest.mark.parametrize("states", [2, 3, 4])
def test_choices_that_wait_for_blocks_still_share_the_prompt(simulate, layout, states):
    async def test(mesh):
        await answer(mesh, fresh_prompt(403), PLAIN | {"n": 4})
        assert total(mesh.groups, "computed_tokens") < 2 * 403

    simulate(test, kv_blocks=29 + states * STATE_PAGES, **layout)


def test_an_answer_that_loses_its_last_tokens_is_still_resumed(simulate):
    async def test(mesh):
        (first,) = await answer(mesh, prompt := fresh_prompt(100), PLAIN | {"max_tokens": 63})
        assert await cached_tokens(mesh, prompt + first.token_ids[:-5] + fresh_prompt(20)) == 144

    simulate(test, prefill=0)


def test_a_chat_returns_to_the_decode_group_that_has_its_kv_but_no_snapshot(simulate):
    async def test(mesh):
        prompt = fresh_prompt(320)
        for _ in range(4):
            await answer(mesh, prompt := prompt + fresh_prompt(32), PLAIN)
        assert total(mesh.decode, "kv_pulled_tokens") == len(prompt)

    simulate(test, decode=2)
