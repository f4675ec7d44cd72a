"""Fits the costs of a step to timed requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from kvbaton.engine.core.cost_model import StepSize
from kvbaton.planner.costs import StepCosts

# The tokens whose arithmetic may take as long as reading the weights: few on a CPU, and hundreds on a GPU.
RIDGES = (0, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
SLOW_PERCENTILE = 75  # of the timings. Requests miss their targets in a host's slower moments.


@dataclass(frozen=True)
class Observation:
    steps: Sequence[StepSize]
    samples: int  # in all of them
    seconds: float
    units: float  # the cores or devices that computed them
    is_whole_request: bool  # then the time includes the gateway's and the router's


class Fit(NamedTuple):
    """The fields of a Platform that have these names."""

    unit: StepCosts
    serial: StepCosts
    request: float


def fit(observations: Sequence[Observation]) -> Fit:
    """The costs with the least relative error, raised to those of the slower observations.

    No cost may be negative. There are only seven, so it tries each way of leaving some out. The serial time
    is left out unless streams were timed on different numbers of cores.
    """
    has_serial = len({each.units for each in observations if not each.is_whole_request}) > 1
    fits, all_terms = [], {ridge: np.array([_terms(o, ridge) for o in observations]) for ridge in RIDGES}
    for ridge, used in product(RIDGES, product(*[[1, 0]] * 6, {has_serial, 0})):
        terms = all_terms[ridge] * used
        scale = np.maximum(terms.max(0), 1e-30)
        costs = np.maximum(np.linalg.lstsq(terms / scale, np.ones(len(terms)))[0] / scale, 0) * used
        fits.append((float(np.square(terms @ costs - 1).sum()), ridge, costs.tolist()))
    _, ridge, best = min(fits)
    slowdowns = 1 / (all_terms[ridge] @ best)
    if has_serial:  # on half the cores, the gateway and the router had the other half
        units = np.array([each.units for each in observations])
        slowdowns = slowdowns[units == units.max()]
    step, token, sample, kv_read, pair, request, serial = (
        np.percentile(slowdowns, SLOW_PERCENTILE) * np.array(best)
    ).tolist()
    costs = StepCosts(step, ridge * token, token=token, sample=sample, kv_read=kv_read, attention_pair=pair)
    return Fit(costs, StepCosts(serial), request)


def _terms(o: Observation, ridge: int) -> list[float]:
    """How often each cost counts, for each second that was observed."""
    counts = [
        len(o.steps),
        sum(max(step.tokens, ridge) for step in o.steps),
        o.samples,
        sum(step.kv_reads for step in o.steps),
        sum(step.attention_pairs for step in o.steps),
    ]
    divided = (count / o.units for count in counts)
    return [count / o.seconds for count in (*divided, o.is_whole_request, len(o.steps))]
