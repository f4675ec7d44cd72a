"""Lists the layouts that a budget allows, and keeps those with the most capacity by arithmetic."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.sharding import Layout
from kvbaton.planner.arithmetic import Arithmetic
from kvbaton.planner.layouts import MeshLayout, Pool, size_group
from kvbaton.planner.scenario import Scenario

DEVICES_PER_HOST = 8  # TP stays within a host
SIZES = (1, 2, 4, 8)  # of TP, of PP, and of the decode pool on CPUs
NO_POOL = Pool(0)


def promising_layouts(scenario: Scenario, arithmetic: Arithmetic, top: int) -> list[MeshLayout]:
    """The best `top` with a prefill pool, and as many without. Raises if no group fits."""

    def capacity(layout: MeshLayout) -> float:
        return arithmetic.capacity(layout).likely.requests

    if scenario.on_cpus:
        layouts = list(_cpu_layouts(scenario))
    else:
        layouts = [max(alike, key=capacity) for alike in _device_layouts(scenario) if alike]
    layouts.sort(key=capacity, reverse=True)
    split, unsplit = (
        [each for each in layouts if bool(each.prefill.groups) == kind] for kind in (True, False)
    )
    return split[:top] + unsplit[:top]


def _cpu_layouts(scenario: Scenario) -> Iterator[MeshLayout]:
    """One prefill group can borrow every core, and TP gains nothing where threads do the same."""
    size_group(scenario, Layout(), 1)
    for prefill, decode in product((0, 1), SIZES):
        with suppress(KvbatonError):
            if prefill + decode <= scenario.budget:
                size_group(scenario, Layout(), prefill + decode)
                yield MeshLayout(Pool(prefill), Pool(decode))


def _device_layouts(scenario: Scenario) -> Iterator[list[MeshLayout]]:
    """A list for each choice of the groups' TP and PP, with every way to divide the devices."""
    shapes, budget = _group_shapes(scenario), scenario.budget
    for decode in shapes:
        yield [MeshLayout(NO_POOL, Pool(budget // decode.ranks, decode))]
        for prefill in shapes:
            counts = range(1, (budget - prefill.ranks) // decode.ranks + 1)
            yield [
                MeshLayout(
                    Pool((budget - count * decode.ranks) // prefill.ranks, prefill), Pool(count, decode)
                )
                for count in counts
            ]


def _group_shapes(scenario: Scenario) -> list[Layout]:
    """Those that fit. There are pipeline stages only if no single one does."""
    shapes, problem = [], ""
    for pp in SIZES:
        for each in (Layout(tp, pp) for tp in SIZES if tp * pp <= scenario.budget):
            try:
                size_group(scenario, each, 1)
                shapes.append(each)
            except KvbatonError as error:
                problem = f"At {each}: {error.message}"
        if shapes:
            return shapes
    raise KvbatonError(f"No group fits --budget {scenario.budget}. {problem}")
