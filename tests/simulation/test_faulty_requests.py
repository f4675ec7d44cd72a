"""A request that crashes routers, or whose handling raises, ends alone."""

import asyncio

import pytest

from kvbaton import Code, KvbatonError
from kvbaton.engine.worker.intake import Intake
from kvbaton.router.requests.admission import Admission
from kvbaton.router.text.output_processor import OutputProcessor
from kvbaton.simulation.clock import run_simulation
from tests.support.simulation import answer, assert_clean, mesh_of

LONG = {"max_tokens": 400, "ignore_eos": True, "seed": 1}


async def beside_bystanders(mesh, message):
    """Sends the request with the seed 66, which must fail while two others get their undisturbed answers."""
    expected = [await answer(mesh, [token], LONG) for token in (1, 2)]
    bystanders = asyncio.gather(*(answer(mesh, [token], LONG) for token in (1, 2)))
    await asyncio.sleep(0.02)
    with pytest.raises(KvbatonError, match=message) as caught:
        await answer(mesh, [3], LONG | {"seed": 66})
    assert (caught.value.code, await bystanders) == (Code.INTERNAL, expected)
    await assert_clean(mesh)
    return sum(service.starts - 1 for service in mesh.services)


@pytest.mark.parametrize("routers", [1, 3])
def test_a_request_that_crashes_routers_is_given_up(tiny, monkeypatch, routers):
    real = Admission._prepare

    async def main():
        async def prepare(admission, tenant, call, *rest):
            if call.sampling.seed == 66:
                await asyncio.sleep(0.001)
                next(s for s in mesh.routers if s.router.manager.admission is admission).kill()
            return await real(admission, tenant, call, *rest)

        monkeypatch.setattr(Admission, "_prepare", prepare)
        async with mesh_of(tiny(), routers=routers) as mesh:
            assert await beside_bystanders(mesh, "crashed 2 routers") == 4

    run_simulation(main())


@pytest.mark.parametrize(
    ("owner", "method", "sampling_of"),
    [
        (OutputProcessor, "add", lambda processor, *_: processor._sampling),
        (Intake, "check", lambda _intake, add: add.sampling),
    ],
)
def test_an_exception_ends_its_request_alone_and_is_logged(
    tiny, monkeypatch, errors, owner, method, sampling_of
):
    real = getattr(owner, method)

    def faulty(*arguments, **options):
        return real(*arguments, **options) if sampling_of(*arguments).seed != 66 else 1 / 0

    async def main():
        async with mesh_of(tiny()) as mesh:
            assert await beside_bystanders(mesh, "Its log has the cause") == 0

    monkeypatch.setattr(owner, method, faulty)
    run_simulation(main())
    assert "Traceback" in errors.pop()
