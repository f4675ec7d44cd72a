"""Gives every HTTP request an id, a log line, a span and metrics. The metric names are public."""

import secrets
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.common.metrics import LATENCY_BUCKETS
from kvbaton.common.service import log
from kvbaton.common.tracing import UNTRACED, start_span

_TRACED = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


class ObservabilityMiddleware:
    """Wraps only `send`, because middleware that wraps `receive` can hide a client's disconnect."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "kvbaton_http_requests", "HTTP requests", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "kvbaton_http_request_seconds",
            "Time to the last byte",
            ["route"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 499  # unless a status is sent before the client leaves
        scope["request_id"] = secrets.token_hex(16)  # a route may put a prefix before it
        span = UNTRACED
        if scope["method"] == "POST" and scope["path"] in _TRACED:
            parent = dict(scope["headers"]).get(b"traceparent", b"").decode("latin-1")
            span = start_span(f"POST {scope['path']}", parent)
        scope["traceparent"] = span.traceparent

        async def send_with_request_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status, id = message["status"], scope["request_id"].encode()
                # OpenAI's clients read the first, and Anthropic's the second.
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", id), (b"request-id", id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("route"), "path", "other")
            log.debug("Request %s: %s %s", scope["request_id"], route, status)
            span.end(str(status) if status >= 500 else "", request_id=scope["request_id"], status=status)
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(time.monotonic() - started)
