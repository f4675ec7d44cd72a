"""No cache, hand-off or failover mixes adapters, even when groups have different ones under one name."""

import asyncio

import pytest

from kvbaton import Code, KvbatonError
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.mesh import wait_until
from tests.support.simulation import answer, assert_clean, mesh_of

PROMPT, OPTIONS = list(range(100)), {"max_tokens": 200, "ignore_eos": True, "seed": 1}
OLD, NEW = {"a": "1", "b": "2"}, {"a": "3"}


async def restart(mesh, groups, adapters):
    for group in groups:
        group.adapters = adapters
        group.kill()
    await wait_until(mesh.is_whole)


def ask(mesh, model, **options):
    return asyncio.create_task(answer(mesh, PROMPT, OPTIONS | {"model": model} | options))


@pytest.mark.parametrize("victim", ["prefill", "decode", "routers"])
def test_each_adapter_keeps_its_own_answer(tiny, victim):
    async def main():
        async with mesh_of(tiny(), remote_prefill="always") as mesh:
            await restart(mesh, mesh.groups, OLD)
            expected = [await ask(mesh, model, cache_salt=str(model)) for model in (None, "a", "b")]
            assert len({tuple(choices[0].token_ids) for choices in expected}) == 3
            for delay in (0.004, 0.02, 0.2):
                answers = [ask(mesh, model) for model in (None, "a", "b")]
                await asyncio.sleep(delay)
                getattr(mesh, victim)[0].kill()
                assert await asyncio.gather(*answers) == expected
                await assert_clean(mesh)

    run_simulation(main())


def test_a_prefill_group_with_another_adapter_of_that_name_is_not_used(tiny):
    async def main():
        async with mesh_of(tiny(), remote_prefill="always") as mesh:
            await restart(mesh, mesh.groups, OLD)
            expected = [await ask(mesh, model) for model in OLD]
            await restart(mesh, mesh.prefill, NEW)
            assert [await ask(mesh, model, cache_salt="new") for model in OLD] == expected

    run_simulation(main())


def test_a_stream_moves_only_to_a_group_with_its_adapter(tiny):
    async def main():
        async with mesh_of(tiny(), prefill=0, recovery_timeout=1) as mesh:
            await restart(mesh, mesh.decode, OLD)
            base, *adapted = (ask(mesh, model) for model in (None, "a", "b"))
            await asyncio.sleep(0.1)
            await restart(mesh, mesh.decode, NEW)
            assert await base
            errors = await asyncio.gather(*adapted, return_exceptions=True)
            assert [error.code for error in errors] == [Code.UNAVAILABLE] * 2
            assert (await mesh.client.status())["adapters"] == ["a"]
            with pytest.raises(KvbatonError, match=r"'b' does not exist. This mesh serves .*, a\."):
                await ask(mesh, "b")
            await assert_clean(mesh)

    run_simulation(main())
