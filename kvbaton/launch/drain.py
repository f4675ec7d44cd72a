"""What `kvbaton serve` does between a SIGTERM and stopping its services."""

import asyncio
import signal
from contextlib import suppress

from kvbaton.client.aio import AsyncClient
from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.common.watchdog import within
from kvbaton.launch.child_process import ChildProcess
from kvbaton.launch.pool_manager import PoolManager
from kvbaton.protos.v1.launcher_pb2 import MESH_PHASE_DRAINING, MESH_PHASE_STOPPING

POLL_SECONDS = 0.05
LAST_WRITE_SECONDS = 2  # for the error events of the requests that have not finished


async def drain_mesh(
    pools: PoolManager, routers: list[AsyncClient], gateway: ChildProcess, seconds: float
) -> None:
    """The routers refuse new requests at once. After `seconds`, they end the remaining ones with an error."""
    log.info("Finishing the requests in progress, for up to %g s. Another signal stops at once.", seconds)
    for phase, timeout in ((MESH_PHASE_DRAINING, seconds), (MESH_PHASE_STOPPING, LAST_WRITE_SECONDS)):
        await pools.set_phase(phase)
        with suppress(TimeoutError):
            return await within(timeout, _wait_until_idle(routers, gateway))
    return None


async def _wait_until_idle(routers: list[AsyncClient], gateway: ChildProcess) -> None:
    """The gateway drains last, so that until then it answers a new request with 503."""
    await asyncio.sleep(POLL_SECONDS)  # for the routers to hear of the phase
    while any(await asyncio.gather(*map(_is_busy, routers))):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    gateway.send_signal(signal.SIGUSR1)
    await gateway.wait()


async def _is_busy(router: AsyncClient) -> bool:
    with suppress(KvbatonError):
        own = (await router.status())["routers"][0]
        return bool(own["running"] or own["queued"])
    return False
