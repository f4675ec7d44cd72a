"""How many routers a layout needs. The simulation gives a router's work no time, so this is arithmetic."""

import math
from typing import NamedTuple

# Seconds of a router's core. They allow for a slower host than the one in docs/benchmarks.md.
REQUEST_SECONDS, TOKEN_SECONDS, REPORT_SECONDS = 2.2e-3, 35e-6, 120e-6
MAX_LOAD, MAX_REPORT_LOAD = 0.75, 0.5  # shares of that core


class Routers(NamedTuple):
    meshes: int  # that the groups must be divided into
    per_mesh: int


ONE_ROUTER = Routers(1, 1)


def routers_for(requests: float, tokens: float, steps: float) -> Routers:
    """The arguments are rates. Routers divide the requests, but each gets a report of every group's steps."""
    reports, own = steps * REPORT_SECONDS, requests * REQUEST_SECONDS + tokens * TOKEN_SECONDS
    meshes = math.ceil(reports / MAX_REPORT_LOAD) or 1
    return Routers(meshes, math.ceil(own / (meshes * MAX_LOAD - reports)) or 1)
