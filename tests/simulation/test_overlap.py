"""A decode group queues its next step behind the running one."""

import pytest

from kvbaton.simulation.clock import run_simulation
from tests.support.simulation import answer, assert_clean, mesh_of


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
    async def main():
        async with mesh_of(tiny(), prefill=0) as mesh:
            (group,), were_ahead = mesh.groups, []
            group.crashes_on = lambda step: were_ahead.append(bool(step.pending_tokens))
            await answer(mesh, [1, 2, 3], {"max_tokens": 20, "ignore_eos": True} | options)
            await assert_clean(mesh)
            assert were_ahead[-19:] == [False, *[ahead] * 18]

    run_simulation(main())
