"""Simulated meshes for tests, and a way to read an answer that notices a lost or repeated token."""

from contextlib import aclosing, suppress

from kvbaton import Completion
from kvbaton.common.settings import ServeSettings
from kvbaton.simulation.mesh import SimulatedMesh, wait_until
from kvbaton.simulation.ranks import Costs

TIMEOUTS = {"transfer_timeout": 0.1, "liveness_timeout": 1}
COSTS = Costs(restart=0.02)


def mesh_of(model, seed=0, costs=COSTS, **layout):
    settings = ServeSettings.without_env(model=str(model), **TIMEOUTS | layout)
    return SimulatedMesh(settings, costs, seed).running()


async def answer(mesh, prompt, options, leave_after=None, key=None):
    """The choices. None if the client leaves first, which it does after `leave_after` events."""
    events, offsets = [], [0] * options.get("n", 1)
    client = mesh.client.with_key(key) if key else mesh.client
    async with aclosing(client.stream(prompt, **options)) as stream:
        async for event in stream:
            assert event.offset == offsets[event.choice], "a token is lost or repeated"
            offsets[event.choice] += len(event.token_ids)
            events.append(event)
            if len(events) == leave_after:
                return None
    return Completion.of(events).choices


async def assert_clean(mesh):
    with suppress(TimeoutError):
        await wait_until(lambda: mesh.is_whole() and not mesh.leftovers(), 5)
    assert (mesh.leftovers(), mesh.is_whole()) == ({}, True), "something is left behind"


def total(groups, name, **labels):
    return sum(
        g.role.engine.metrics.registry.get_sample_value(f"kvbaton_{name}_total", labels) for g in groups
    )
