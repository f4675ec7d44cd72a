"""Ranks a scenario's layouts. Each is simulated in a process of its own."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence

from kvbaton.common.errors import KvbatonError
from kvbaton.common.parent_death import set_parent_death_signal
from kvbaton.planner.arithmetic import Arithmetic, Capacity
from kvbaton.planner.layouts import MeshLayout
from kvbaton.planner.pruning import promising_layouts
from kvbaton.planner.scenario import Scenario
from kvbaton.planner.search import Prediction, predict


def rank_layouts(scenario: Scenario, chosen: Sequence[MeshLayout], top: int) -> list[Prediction]:
    """The best comes first. Of two with equal goodput, that is the one whose streams pause less."""
    arithmetic = Arithmetic(scenario)
    layouts = chosen or promising_layouts(scenario, arithmetic, top)
    jobs = [(scenario, layout, _capacity(scenario, arithmetic, layout)) for layout in layouts]
    print(f"Simulating {', '.join(map(str, layouts))}", file=sys.stderr)
    processes = min(len(jobs), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(processes, _stop_with_parent) as pool:
        predictions = pool.starmap(predict, jobs, chunksize=1)
    return sorted(predictions, key=lambda p: (-p.goodput, p.latencies.get("longest_pause", {}).get(90, 0)))


def _capacity(scenario: Scenario, arithmetic: Arithmetic, layout: MeshLayout) -> Capacity:
    try:
        if layout.ranks > scenario.budget:
            raise KvbatonError(f"It has {layout.ranks} ranks. Raise --budget, which is {scenario.budget}.")
        if scenario.on_cpus and any(pool.each.ranks > 1 for pool in layout.pools.values()):
            raise KvbatonError("TP and PP are not predicted on CPUs. Leave them out.")
        return arithmetic.capacity(layout)
    except KvbatonError as error:
        raise KvbatonError(f"--layout {layout}: {error.message}", error.code) from None


def _stop_with_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_parent_death_signal(signal.SIGKILL)
