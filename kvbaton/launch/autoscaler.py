"""`serve --autoscale`: follows the sizes that the routers advise, within bounds and a group at a time."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from kvbaton.client.aio import AsyncClient
from kvbaton.common.errors import KvbatonError
from kvbaton.common.limits import MAX_GROUPS
from kvbaton.common.service import log
from kvbaton.common.settings import ServeSettings
from kvbaton.launch.control import Control
from kvbaton.launch.desired_state import Goal
from kvbaton.launch.pools import Pools

GROWTH = 4  # the default upper bound, in starting sizes
RETRY_AFTER = 60  # windows, for a pool that could not change

Sizes = Mapping[str, int]
Bounds = Mapping[str, range]


def sizes_of(goal: Goal) -> Sizes:
    return {"prefill": goal.prefill or 0, "decode": goal.decode}


def bounds_of(settings: ServeSettings, start: Sizes) -> Bounds:
    bounds = {}
    for role, size in start.items():
        fewest, most = getattr(settings, f"min_{role}"), getattr(settings, f"max_{role}")
        if not settings.autoscale and (fewest, most) != (None, None):
            raise KvbatonError(f"--min-{role} and --max-{role} are bounds for --autoscale. Add that flag.")
        most = min(GROWTH * size, MAX_GROUPS) if most is None else most
        bounds[role] = range(size if fewest is None else fewest, most + 1)
        if size not in bounds[role]:
            raise KvbatonError(f"--{role} is {size}, which is outside --min-{role} and --max-{role}.")
    return bounds


def next_steps(sizes: Sizes, advice: Mapping[str, Sizes], bounds: Bounds) -> list[tuple[str, int]]:
    """Shrinking first, since it frees room. The advice counts groups that others started too."""
    steps = []
    for role, size in sizes.items():
        ready, wanted = advice[role]["ready"], advice[role]["wanted"]
        step = (wanted > ready) - (wanted < ready)
        if step and ready >= size and size + step in bounds[role]:  # a pool that is short is being mended
            steps.append((role, size + step))
    return sorted(steps, key=lambda step: step[1] - sizes[step[0]])


async def autoscale(
    pools: Pools, control: Control, router: AsyncClient, bounds: Bounds, window: float
) -> None:
    barred: dict[tuple[str, int], float] = {}  # steps that failed, and until when
    while True:
        await asyncio.sleep(window)
        status = None
        with suppress(KvbatonError):
            status = await router.status() if pools.done else None
        steps = next_steps(sizes_of(pools.goal), status, bounds) if status and pools.done else []
        if not (step := next((s for s in steps if barred.get(s, 0) < time.monotonic()), None)):
            continue
        role, size = step
        log.info("The load calls for a %s pool of %d.", role, size)
        try:
            await control.scale({role: size})
            while not pools.done:  # noqa: ASYNC110
                await asyncio.sleep(window)
        except KvbatonError as error:
            log.warning("It stays as it is: %s", error.message)
        if sizes_of(pools.goal)[role] == size:
            barred.clear()  # the room has changed
        else:
            barred[step] = time.monotonic() + RETRY_AFTER * window
