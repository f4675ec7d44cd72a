"""`serve --autoscale`: moves each pool towards the size that the routers want, one group at a time."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from kvbaton.client.aio import AsyncClient
from kvbaton.common.errors import KvbatonError
from kvbaton.common.limits import MAX_GROUPS
from kvbaton.common.service import log
from kvbaton.common.settings import ServeSettings
from kvbaton.launch.launcher_service import LauncherService
from kvbaton.launch.pool_manager import PoolManager

# Without --max-prefill or --max-decode, a pool may grow to this many times its starting size.
DEFAULT_MAX_GROWTH = 4
RETRY_AFTER_WINDOWS = 60  # scaling windows to wait before retrying a resize that failed

PoolSizes = Mapping[str, int]
PoolBounds = Mapping[str, range]


def pool_bounds(settings: ServeSettings, start: PoolSizes) -> PoolBounds:
    bounds = {}
    for role, size in start.items():
        minimum, maximum = getattr(settings, f"min_{role}"), getattr(settings, f"max_{role}")
        if not settings.autoscale and (minimum, maximum) != (None, None):
            raise KvbatonError(f"--min-{role} and --max-{role} are bounds for --autoscale. Add that flag.")
        maximum = min(DEFAULT_MAX_GROWTH * size, MAX_GROUPS) if maximum is None else maximum
        bounds[role] = range(size if minimum is None else minimum, maximum + 1)
        if size not in bounds[role]:
            raise KvbatonError(f"--{role} is {size}, which is outside --min-{role} and --max-{role}.")
    return bounds


def next_steps(
    sizes: PoolSizes, status: Mapping[str, PoolSizes], bounds: PoolBounds
) -> list[tuple[str, int]]:
    """The resizes that are due, as (role, new size). Shrinking comes first, since it frees capacity.

    `sizes` counts only this launcher's groups. The router's `status` also counts groups started elsewhere.
    """
    steps = []
    for role, size in sizes.items():
        ready, wanted = status[role]["ready"], status[role]["wanted"]
        step = (wanted > ready) - (wanted < ready)
        # With fewer ready groups than its size, the pool is waiting for a restart, so it is left alone.
        if step and ready >= size and size + step in bounds[role]:
            steps.append((role, size + step))
    return sorted(steps, key=lambda step: step[1] - sizes[step[0]])


async def autoscale(
    pools: PoolManager, service: LauncherService, router: AsyncClient, bounds: PoolBounds, window: float
) -> None:
    retry_at: dict[tuple[str, int], float] = {}  # when each failed step may be tried again
    while True:
        await asyncio.sleep(window)
        status = None
        with suppress(KvbatonError):
            status = await router.status() if pools.done else None
        steps = next_steps(pools.desired.sizes, status, bounds) if status and pools.done else []
        if not (step := next((s for s in steps if retry_at.get(s, 0) < time.monotonic()), None)):
            continue
        role, size = step
        log.info("The load calls for a %s pool of %d.", role, size)
        try:
            await service.scale({role: size})
            while not pools.done:  # noqa: ASYNC110
                await asyncio.sleep(window)
        except KvbatonError as error:
            log.warning("It stays as it is: %s", error.message)
        if pools.desired.sizes[role] == size:
            retry_at.clear()  # the free capacity has changed, so the failed steps may succeed
        else:
            retry_at[step] = time.monotonic() + RETRY_AFTER_WINDOWS * window
