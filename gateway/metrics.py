"""The gateway's metrics. The names are public."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.common.metrics import SECONDS


class Measured:
    """Wraps `send` alone: middleware that wraps `receive` can hide a client's disconnect."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "kvbaton_http_requests", "HTTP requests", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "kvbaton_http_request_seconds",
            "Time to the last byte",
            ["route"],
            buckets=SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 499  # unless a status is sent before the client leaves

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.monotonic() - started)
