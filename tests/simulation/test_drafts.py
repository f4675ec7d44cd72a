"""Drafts change no answer, and are made only where they pay."""

import asyncio
import os
import random
from dataclasses import replace

import pytest

from kvbaton.engine.core import outputs
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.ranks import Costs
from tests.support.simulation import COSTS, answer, assert_clean, mesh_of

SEEDS = int(os.environ.get("HISTORY_SEEDS", 12))
AB = dict.fromkeys(b"ab", 100)  # with so few tokens to choose from, guesses are often right
LOOP = {"logit_bias": {ord("a"): 100}, "max_tokens": 100}
OPTIONS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"logprobs": True, "top_logprobs": 2},
    {"logprobs": True, "echo": True, "logit_bias": AB},
    {"logit_bias": AB, "repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.1},
    {"logit_bias": AB, "stop": ["abba", "bbbb"]},
    {"logit_bias": AB, "stop_token_ids": [ord("b")], "min_tokens": 9},
    {"logit_bias": {ord("a"): 100}, "stop": "a" * 13},
    {"regex": "(abc|abd){3,9}e"},
    {"regex": "a{9}b{9}[ab]{9}", "logprobs": True, "frequency_penalty": 0.1},
    {"regex": "([ab]é日本😀 ){2,4}", "logprobs": True},
    {"regex": "[ab]{2}cdefg[ab]{2}hijk", "ignore_eos": True},
    {"regex": "[ab]{3}cdefgh[ab]{3}", "stop_token_ids": [ord("g")]},
    {"regex": "([ab]cdefg){9}", "stop": "gbcd"},
    {"json_schema": {"properties": {"first": {"enum": ["ab", "ac"]}}, "required": ["first"]}},
]


def draft_counts(mesh):
    loads = [group.role.engine.load_meter.read(0) for group in mesh.groups]
    return sum(load.drafted_tokens for load in loads), sum(load.accepted_tokens for load in loads)


@pytest.fixture(scope="module")
def cases(tiny):
    """Requests, each with its answer from a group that makes no drafts."""

    def random_request(rng):
        prompt = rng.choice([[], [1] * 20]) + rng.choices(b"ab", k=rng.choice([1, 15, 16, 30]))
        options = {"n": rng.choice([1, 1, 3]), "max_tokens": rng.randint(10, 40), "seed": rng.randrange(99)}
        return prompt, options | rng.choice(OPTIONS)

    async def plain():
        async with mesh_of(tiny(), prefill=0, draft_tokens=0) as mesh:
            requests = [random_request(random.Random(seed)) for seed in range(80)]
            return [(prompt, options, await answer(mesh, prompt, options)) for prompt, options in requests]

    return run_simulation(plain())


async def histories(model, cases, seed):
    """Returns the accepted draft tokens of the groups that are still up."""
    rng = random.Random(seed)
    layout = {
        "draft_model": str(model) if seed % 2 else None,
        "draft_tokens": rng.choice([1, 4, 16]),
        "prefill": rng.choice([0, 1]),
        "decode": rng.choice([1, 2]),
        "decode_pp": rng.choice([1, 2]),
        "kv_blocks": rng.choice([7, 12, 64]),
        "max_batch_tokens": rng.choice([6, 24, 64]),
    }

    async def check(prompt, options, expected):
        await asyncio.sleep(rng.random() / 50)
        got = await answer(mesh, prompt, options, leave_after=rng.choice([None] * 5 + [4]))
        assert got in (None, expected), "an answer has changed"

    async def fault():
        await asyncio.sleep(rng.random() / 20)
        group = rng.choice(mesh.groups)
        rng.choice([group.kill, group.drain, lambda: None])()

    accepted = 0
    async with mesh_of(model, seed, **layout) as mesh:
        for _ in range(25):
            await asyncio.gather(
                fault(), *(check(*case) for case in rng.sample(cases, rng.choice([1, 1, 3])))
            )
            await assert_clean(mesh)
            accepted = max(accepted, draft_counts(mesh)[1])
    return accepted


@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 4)) for s in range(SEEDS)])
def test_drafts_change_no_answer_whatever_happens(tiny, cases, seed):
    assert run_simulation(histories(tiny(), cases, seed)) > 0


def test_those_histories_catch_a_draft_that_is_trusted(tiny, cases, monkeypatch):
    monkeypatch.setattr(outputs, "_num_accepted", lambda chunk, *_: min(len(chunk.draft.tokens), 1))
    with pytest.raises(ExceptionGroup) as caught:
        run_simulation(histories(tiny(), cases, 1))
    assert "an answer has changed" in repr(caught.value.exceptions[0])


def counts_for(model, *requests, prompt=(1, 2, 3), **layout):
    """The draft tokens that were checked and accepted, and the rows that the draft model computed."""

    async def run():
        async with mesh_of(model, **{"prefill": 0, "draft_tokens": 16} | layout) as mesh:
            (group,), rows = mesh.groups, []
            group.crashes_on = lambda step: rows.append(len(step.batch.tokens) * step.on_draft_model)
            for options in requests:
                await answer(mesh, list(prompt), {"ignore_eos": True, "seed": 1} | options)
            return *draft_counts(mesh), sum(rows)

    return run_simulation(run())


@pytest.mark.parametrize("more", [{}, {"frequency_penalty": 0.1}, {"regex": "a+"}, {"n": 3}])
def test_text_that_repeats_comes_mostly_from_drafts(tiny, more):
    drafted, accepted, _ = counts_for(tiny(), LOOP | more)
    assert drafted == accepted > 75 * more.get("n", 1)


@pytest.mark.parametrize(
    "situation",
    [
        {"draft_tokens": 0},
        {"draft_tokens": None},
        {"costs": Costs(step=0, token=0.001)},
    ],
)
def test_there_are_no_drafts_where_they_are_off_or_cannot_pay(tiny, situation):
    assert counts_for(tiny(), LOOP, **situation) == (0, 0, 0)


def test_a_draft_model_is_used_only_if_it_is_fast_enough(tiny):
    options, model = {"max_tokens": 200}, str(tiny())
    drafted, accepted, _ = counts_for(model, options, draft_model=model)
    assert 100 < accepted < drafted < 2.5 * accepted
    assert counts_for(model, options, draft_model=model, costs=replace(COSTS, draft_model=1))[2] == 0


def test_a_draft_model_that_is_always_wrong_is_seldom_tried(tiny):
    options = {"max_tokens": 400, "logit_bias": {1: 1}}  # the fake model's tokens then differ from the drafts
    assert counts_for(tiny(), options, draft_model=str(tiny()))[0] < 80


def test_a_draft_model_whose_tokens_a_grammar_refuses_is_seldom_tried(tiny):
    options = {"max_tokens": 400, "regex": "[0-9]{400}"}
    assert counts_for(tiny(), options, draft_model=str(tiny()))[2] < 450  # catching up takes 400 rows


def test_the_draft_model_computes_a_prompt_once_and_only_for_a_long_answer(tiny):
    layout = {"prompt": random.Random(0).choices(range(256), k=900), "draft_model": str(tiny())}
    assert counts_for(tiny(), {"max_tokens": 5}, **layout)[2] == 0
    assert 900 < counts_for(tiny(), *[{"max_tokens": 60}] * 2, **layout)[2] < 1300


def test_text_that_a_grammar_forces_comes_from_drafts(tiny):
    options = {"regex": "[0-9]the quick brown fox [0-9] jumps over a lazy dog", "ignore_eos": False}
    drafted, accepted, _ = counts_for(tiny(), options | {"max_tokens": 60})
    assert drafted == accepted > 30


def test_forced_text_is_not_drafted_past_a_stop_token(tiny):
    options = {"regex": "[0-9]abcdefgh", "stop_token_ids": [ord("f")], "ignore_eos": False}
    drafted, accepted, _ = counts_for(tiny(), options | {"max_tokens": 60})
    assert drafted == accepted > 0


@pytest.mark.parametrize(
    ("second", "is_drafted"), [({}, True), ({"key": "b" * 16}, False), ({"cache_salt": "other"}, False)]
)
def test_drafts_come_from_earlier_answers_to_the_same_key_and_salt_alone(tiny, second, is_drafted):
    async def run():
        layout = {"api_key": ["a" * 16, "b" * 16], "share_cache_across_keys": True, "draft_tokens": 16}
        async with mesh_of(tiny(), **layout) as mesh:
            for more in ({}, second):
                options = {"key": "a" * 16, "ignore_eos": True, "seed": 1, "max_tokens": 80} | more
                await answer(mesh, [1, 2, 3], options, key=options.pop("key"))
            return draft_counts(mesh)[1]

    accepted = run_simulation(run())
    assert accepted > 60 if is_drafted else accepted < 5


def test_a_choice_that_is_behind_drafts_from_one_that_is_ahead(tiny):
    options = {"n": 2, "temperature": 0, "max_tokens": 80}
    assert counts_for(tiny(), options, max_sequences=1)[1] > 60
