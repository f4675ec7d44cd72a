"""Whatever happens to the groups and routers, each answer is the undisturbed one and nothing is left behind.

A history is some requests and some faults, each of which strikes after a chosen message on the network.
`HISTORY_SEEDS=2000 pytest tests/simulation` runs more of them.
"""

import asyncio
import functools
import itertools
import os
import random
from dataclasses import replace

import pytest

from kvbaton.engine.core.kv_sources import Received
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import SequenceState
from kvbaton.engine.kv.manager import KvManager
from kvbaton.router.requests.attempt import Attempt, AttemptState
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.simulation.clock import run_simulation
from tests.support.simulation import COSTS, answer, assert_clean, mesh_of

SEEDS, HISTORIES_PER_SEED = int(os.environ.get("HISTORY_SEEDS", 40)), 50
KEYS = ("a", "b")
# They have one cache part that keeps all, two parts whose blocks differ in size, and one part with a window.
MODELS = {"llama3": {}, "gemma3": {"sliding_window": 12, "sliding_window_pattern": 5}, "mistral": {}}
FAULTS = {
    "killed": lambda service: service.kill(),
    "drained": lambda group: group.drain(),
    "delayed": lambda service: service.pause(0.01),
    "delayed past the transfer timeout": lambda service: service.pause(0.15),
    "delayed past the liveness timeout": lambda service: service.pause(1.2),
}
OPTIONS = [
    {},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"logprobs": True, "top_logprobs": 2},
    {"repetition_penalty": 1.5, "presence_penalty": 1, "min_tokens": 1},
    {"logit_bias": dict.fromkeys(b"abc", 100), "stop": ["a", "bc"]},
    {"logit_bias": dict.fromkeys(b"abc", 100), "stop_token_ids": [ord("a")]},
    {"logit_bias": dict.fromkeys(b"ab", 100), "stop_token_ids": [ord("a")], "min_tokens": 4, "max_tokens": 9},
    {"regex": "[a-f]{2,5}"},
    {"echo": True, "logprobs": True},
    {"priority": -1},
    {"priority": 1, "batch_id": "b"},
]


def random_request(rng):
    prompt = rng.choice([[], [1] * 20]) + rng.choices(range(256), k=rng.choice([1, 12, 15, 16, 28, 43, 50]))
    options = {
        "n": rng.choice([1, 1, 1, 3]),
        "max_tokens": rng.choice([1, 2, 3, 6]),
        "seed": rng.randrange(99),
    }
    return prompt, options | rng.choice(OPTIONS)


def random_layout(rng):
    return {
        "prefill": rng.choice([0, 1, 1, 2, 2]),
        "decode": rng.choice([1, 2]),
        "routers": rng.choice([1, 1, 1, 2]),
        "remote_prefill": rng.choice(["always", "always", "auto"]),
        "prefill_pp": rng.choice([1, 2]),
        "decode_pp": rng.choice([1, 2]),
        "prefill_block_size": rng.choice([16, 32]),
        "decode_block_size": rng.choice([16, 16, 48]),
        "kv_blocks": rng.choice([5, 6, 32]),  # the small pools cause waiting, eviction and preemption
        "max_batch_tokens": rng.choice([24, 64]),
        "max_sequences": rng.choice([2, 3, 128]),
        "api_key": KEYS,
    }


@pytest.fixture(scope="module")
def cases_for(tiny):
    """Gives a model, and requests with their answers from a group that is alone and has nothing cached.

    With two pipeline stages, it schedules no step ahead.
    """

    async def undisturbed(model):
        requests = [random_request(random.Random(seed)) for seed in range(150)]
        async with mesh_of(model, prefill=0, pp=2) as mesh:
            return [
                (p, o, await answer(mesh, p, o | {"cache_salt": str(i)})) for i, (p, o) in enumerate(requests)
            ]

    @functools.cache
    def cases_for(kind):
        return (model := tiny(kind, **MODELS[kind])), run_simulation(undisturbed(model))

    return cases_for


async def run_history(mesh, cases, faults, salt, leave_after=None):
    """`faults` maps a message's number to a function. Returns how many messages the answers took."""
    numbers = itertools.count()
    mesh.network.after_delivery = lambda: faults.get(next(numbers), int)()
    async with asyncio.timeout(20):
        requests = [
            answer(mesh, prompt, options | {"cache_salt": salt}, leave_after if i == 0 else None, KEYS[i % 2])
            for i, (prompt, options, _) in enumerate(cases)
        ]
        answers = await asyncio.gather(*requests)
    mesh.network.after_delivery = None
    for got, (_, _, expected) in zip(answers, cases, strict=True):
        assert got in (None, expected), "an answer has changed"
    await assert_clean(mesh)
    return next(numbers)


def random_fault(mesh, rng):
    def strike():
        if rng.random() < 0.15:
            return FAULTS[rng.choice(["killed", "delayed"])](rng.choice(mesh.routers))
        busy = [group for group in mesh.groups if group.is_up and group.role.requests]
        (fault,) = rng.choices(list(FAULTS.values()), [5, 3, 3, 3, 1])
        return fault(rng.choice(busy or mesh.groups))

    return strike


def random_histories(cases_for, seed):
    kind = ["llama3", "gemma3", "llama3", "gemma3", "mistral"][seed % 5]
    return run_simulation(histories_on_one_mesh(*cases_for(kind), seed))


async def histories_on_one_mesh(model, cases, seed):
    """They run one after another, so each starts with the caches that the last one left."""
    rng, messages = random.Random(seed), []
    costs = replace(COSTS, token=0.001) if seed % 2 else COSTS  # then even a short prefix is worth pulling
    async with mesh_of(model, seed, costs, **random_layout(rng)) as mesh:
        for _ in range(HISTORIES_PER_SEED):
            some = rng.sample(cases, rng.choice([1, 1, 2, 3]))
            # Two faults at most: after a third crash, a request may rightly be taken for the cause.
            faults = {
                rng.randrange(10 + 20 * len(some)): random_fault(mesh, rng) for _ in range(rng.choice([1, 2]))
            }
            leave_after = rng.choice([None] * 5 + [1, 2])
            messages.append(await run_history(mesh, some, faults, rng.choice("abcdefgh"), leave_after))
    return messages


@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 5)) for s in range(SEEDS)])
def test_random_histories(cases_for, seed):
    random_histories(cases_for, seed)


def test_a_seed_gives_the_same_histories_every_time(cases_for):
    assert random_histories(cases_for, 1) == random_histories(cases_for, 1)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_fault_after_each_message_of_a_hand_off(tiny, role, fault):
    prompt, options, states = list(range(50)), {"n": 2, "max_tokens": 3, "seed": 1}, set()

    model = tiny("gemma3", **MODELS["gemma3"])

    def strike(mesh):
        attempts = mesh.routers[0].router.dispatcher.attempts.values()
        states.update(attempt.state for each in attempts for attempt in each)
        states.update(
            s.state for g in mesh.groups for s in (*g.role.scheduler.running, *g.role.scheduler.waiting)
        )
        FAULTS[fault](max(getattr(mesh, role), key=lambda group: len(group.role.requests)))

    async def every_point():
        async with mesh_of(model, prefill=2, decode=2, remote_prefill="always", max_batch_tokens=24) as mesh:
            case = prompt, options, await answer(mesh, prompt, options)
            messages = await run_history(mesh, [case], {}, "undisturbed")
            # Heartbeats shift the messages' numbers, so one pass may miss a state that lasts for only two.
            for turn in range(3 * messages):
                if turn < messages or not states >= every_state:
                    await run_history(mesh, [case], {turn % messages: lambda: strike(mesh)}, str(turn))

    hand_off = ["RESERVING", "PREFILL_QUEUED", "PREFILLING", "TRANSFERRING", "DECODING"]
    every_state = {*(AttemptState[name] for name in hand_off), SequenceState.RECEIVING}
    run_simulation(every_point())
    assert states >= every_state


@pytest.mark.parametrize(
    "seed", [pytest.param(s, marks=[pytest.mark.slow] * (s >= 2)) for s in range(SEEDS // 6)]
)
def test_histories_of_prompts_that_arrive_together_with_a_common_prefix(tiny, seed):
    rng, kind = random.Random(seed), list(MODELS)[seed % 3]
    model, common = tiny(kind, **MODELS[kind]), rng.choices(range(256), k=64)

    async def main():
        cases = []
        async with mesh_of(model, prefill=0) as mesh:
            for i in range(12):
                own, options = random_request(rng)
                prompt = common[: rng.choice([32, 50, 64])] + own[: rng.choice([0, 1, 16])]
                cases.append((prompt, options, await answer(mesh, prompt, options | {"cache_salt": str(i)})))
        drafts = rng.choice([{}, {"draft_model": str(model)}])
        layout = random_layout(rng) | drafts | {"kv_blocks": rng.choice([8, 12, 32])}
        async with mesh_of(model, seed, share_cache_across_keys=True, **layout) as mesh:
            for _ in range(10):
                faults = {rng.randrange(100): random_fault(mesh, rng)}
                leave_after = rng.choice([None, 1])
                await run_history(mesh, rng.sample(cases, 5), faults, rng.choice("abcdef"), leave_after)

    run_simulation(main())


def trust_unconfirmed_kv(real):
    return lambda self, s, _, *rest: real(
        self, s, Received(self.kv.reserve(s, len(s.tokens)), len(s.tokens), 0), *rest
    )


def forget_to_abort(_):
    return lambda group, attempt_id: group.attempts.pop(attempt_id, None)


def cache_blocks_before_they_are_full(real):
    return lambda kv, sequence, start, stop: real(kv, sequence, start, len(sequence.tokens))


def keep_one_block_too_few(real):
    def advance(kv, sequence, start, stop):
        real(kv, sequence, start, stop)
        part = kv.spec.parts[-1]
        if 0 < (first := part.first_block(stop, kv.block_size)) < stop // kv.block_size:
            kv.pool.release(sequence.tables.remove(part, [first]))

    return advance


def cache_blocks_that_a_transfer_began_in(_):
    def skip_to(kv, sequence, starts, stop, leaving_for):
        sequence.tables.starts = [start - start % kv.block_size for start in starts]

    return skip_to


def ignore_a_lost_prefill_group(real):
    return lambda attempt, group, loss: attempt.state is AttemptState.PREFILLING or real(attempt, group, loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "symptom"),
    [
        (Scheduler, "finish_receiving", trust_unconfirmed_kv, "an answer has changed"),
        (WorkerGroup, "abort", forget_to_abort, "something is left behind"),
        (KvManager, "advance", cache_blocks_before_they_are_full, "an answer has changed"),
        (KvManager, "advance", keep_one_block_too_few, "an answer has changed"),
        (KvManager, "skip_to", cache_blocks_that_a_transfer_began_in, "an answer has changed"),
        (Attempt, "on_lost", ignore_a_lost_prefill_group, "TimeoutError"),
    ],
)
def test_the_histories_catch_a_planted_bug(cases_for, monkeypatch, errors, owner, method, bug, symptom):
    for kind in MODELS:  # the right answers come from the right code
        cases_for(kind)
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))

    def shows_the_symptom(seed):
        try:
            random_histories(cases_for, seed)
        except ExceptionGroup as caught:
            return symptom in repr(caught.exceptions[0])
        return False

    assert any(map(shows_the_symptom, range(SEEDS)))
    errors.clear()
