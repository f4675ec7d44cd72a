"""When a decode group starts its steps: at once behind the last one, or late while it lends its cores."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest

from kvbaton.engine.core.time_budget import HEADROOM, MAX_LENDING_GAP, MAX_LENDING_STEPS
from kvbaton.simulation.clock import run_simulation
from tests.support.simulation import COSTS, answer, assert_clean, mesh_of

STEP = COSTS.step + COSTS.token


def decode_steps(model, options, cores_wanted=False, **layout):
    """Each step's end, and whether it was scheduled ahead."""

    async def run():
        async with mesh_of(model, prefill=0, **layout) as mesh:
            (group,), steps = mesh.groups, []
            group.ranks.cores_wanted, clock = cores_wanted, group.role.engine.clock
            group.crashes_on = lambda step: steps.append((clock(), bool(step.pending_tokens)))
            await answer(mesh, [1, 2, 3], {"max_tokens": 20, "ignore_eos": True} | options)
            await assert_clean(mesh)
            return steps[-19:]

    return run_simulation(run())


@pytest.mark.parametrize(
    ("options", "ahead"),
    [
        ({}, True),
        ({"logprobs": True, "logit_bias": {5: 1}}, True),
        ({"frequency_penalty": 1}, False),
        ({"regex": "[a-f]{40}", "ignore_eos": False}, False),
    ],
)
def test_a_step_is_scheduled_ahead_unless_it_depends_on_the_last_token(tiny, options, ahead):
    assert [was_ahead for _, was_ahead in decode_steps(tiny(), options)] == [False, *[ahead] * 18]


@pytest.mark.parametrize(
    ("cores_wanted", "tpot_target", "gap"),
    [
        (False, 0.05, STEP),
        (True, 0.05, HEADROOM * 0.05),
        (True, STEP, STEP),
        (True, math.inf, MAX_LENDING_GAP),
    ],
)
def test_a_group_lends_only_the_time_by_which_it_is_ahead_of_its_target(tiny, cores_wanted, tpot_target, gap):
    steps = decode_steps(tiny(), {}, cores_wanted, tpot_target=tpot_target)
    assert [later - earlier for (earlier, _), (later, _) in pairwise(steps)] == pytest.approx(
        [gap] * 18, rel=0.05
    )


def test_a_slow_group_with_a_loose_target_lends_most_of_its_time(tiny):
    steps = decode_steps(tiny(), {}, True, tpot_target=9, costs=replace(COSTS, step=0.3))
    assert steps[-1][0] - steps[-2][0] == pytest.approx(MAX_LENDING_STEPS * 0.3, rel=0.05)
