"""Finds one layout's goodput by simulated trials, and describes the layout at that rate."""

import logging
import math
import sys
from dataclasses import dataclass, field

import numpy as np

from kvbaton.bench.goodput import highest_passing
from kvbaton.common.service import log
from kvbaton.planner.arithmetic import Capacity, Limit
from kvbaton.planner.layouts import MeshLayout
from kvbaton.planner.routers import ONE_ROUTER, Routers, routers_for
from kvbaton.planner.scenario import Scenario
from kvbaton.planner.trial import Outcome, SimulatedTrial
from kvbaton.simulation.clock import run_simulation

RATE_STEP = 1.05  # the ratio between neighbouring rates
STRIDE, LOWEST = 4, -60  # in those steps. The lowest rate is a twentieth of the capacity.
PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Prediction:
    layout: MeshLayout
    capacity: Capacity
    goodput: float  # requests a second. 0 if no rate is on target.
    limit: Limit
    rate: float = 0  # at which the rest holds: the scenario's, or else the goodput
    latencies: dict[str, dict[int, float]] = field(default_factory=dict)  # seconds, by percentile
    peak_kv_blocks: dict[str, int] = field(default_factory=dict)
    routers: Routers = ONE_ROUTER  # for the goodput
    attainment: list[tuple[float, float]] = field(default_factory=list)  # of each trial, by its rate


def predict(scenario: Scenario, layout: MeshLayout, capacity: Capacity) -> Prediction:
    """The goodput is at most the capacity, although a short trial may pass a higher rate."""
    if not capacity.likely.requests:
        return Prediction(layout, capacity, 0, capacity.likely.limit)
    log.setLevel(logging.ERROR)  # the simulated router would log every request
    return run_simulation(_search(scenario, layout, capacity))


async def _search(scenario: Scenario, layout: MeshLayout, capacity: Capacity) -> Prediction:
    outcomes: dict[int, Outcome] = {}  # by the steps from the capacity to the rate

    async def simulate(rate: float, may_stop: bool = True) -> Outcome:
        outcome = await SimulatedTrial(scenario, layout, capacity).run(rate, may_stop)
        print(f"  {layout}, {rate:,.3g} requests/s: {outcome.trial}", file=sys.stderr, flush=True)
        return outcome

    async def passes(index: int) -> bool:
        if not LOWEST <= index <= 0:
            return index < LOWEST
        outcomes[index] = await simulate(capacity.most.requests * RATE_STEP**index)
        return outcomes[index].trial.passed

    start = round(math.log(capacity.likely.requests / capacity.most.requests, RATE_STEP)) - 1
    index = await highest_passing(passes, max(start, LOWEST), STRIDE)
    passed, failed = outcomes.get(index), outcomes.get(index + 1)
    shown = await simulate(scenario.rate, may_stop=False) if scenario.rate else passed or outcomes[index + 1]
    goodput = passed.rate if passed else 0
    return Prediction(
        layout,
        capacity,
        goodput,
        limit=failed.limit if failed and failed.limit else capacity.most.limit,
        rate=shown.rate,
        latencies=_latencies(shown),
        peak_kv_blocks=shown.peak_kv_blocks,
        routers=routers_for(
            goodput, goodput * scenario.mean.output, passed.steps_per_second if passed else 0
        ),
        attainment=sorted((each.rate, each.trial.attainment) for each in outcomes.values()),
    )


def _latencies(outcome: Outcome) -> dict[str, dict[int, float]]:
    timings = outcome.trial.timings
    seconds = {
        "ttft": [each.ttft for each in timings],
        "tpot": [each.tpot for each in timings],
        "longest_pause": [each.max_gap for each in timings],
    }
    return {
        name: dict(zip(PERCENTILES, np.percentile(values, PERCENTILES).tolist(), strict=True))
        for name, values in seconds.items()
    }
