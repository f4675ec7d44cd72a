"""The main function of each service, for its command and for `serve`.

Each imports its code when it runs, so that no process loads another service's libraries.
"""

from collections.abc import Callable
from typing import Any

from kvbaton.common.settings import GatewaySettings, RouterSettings, WorkerSettings


def run_prefill(settings: WorkerSettings) -> None:
    from kvbaton.engine.worker.process import run_worker
    from kvbaton.launch.executors import executor_for
    from kvbaton.prefill_svc.service import Prefill

    run_worker(Prefill, settings, executor_for(settings))


def run_decode(settings: WorkerSettings) -> None:
    from kvbaton.decode_svc.service import Decode
    from kvbaton.engine.worker.process import run_worker
    from kvbaton.launch.executors import executor_for

    run_worker(Decode, settings, executor_for(settings))


def run_router(settings: RouterSettings) -> None:
    from kvbaton.router.main import run_router

    run_router(settings)


def run_gateway(settings: GatewaySettings) -> None:
    from kvbaton.gateway.main import run_gateway

    run_gateway(settings)


SERVICES: dict[str, Callable[[Any], None]] = {
    "prefill": run_prefill,
    "decode": run_decode,
    "router": run_router,
    "gateway": run_gateway,
}
