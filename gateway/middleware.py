"""Gives every HTTP request an id, a log line, a span and metrics. The metric names are public."""

import logging
import secrets
import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.metrics import LATENCY_BUCKETS
from kvbaton.common.request_log import MAX_ID_LENGTH, PHASES, RequestLine
from kvbaton.common.tracing import UNTRACED, Span, start_span

_TRACED = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
_POLLED = ("/health", "/status", "/metrics", "/metrics/targets")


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
        headers, span = dict(scope["headers"]), UNTRACED
        caller_id = headers.get(b"x-request-id", b"")[:MAX_ID_LENGTH].decode("latin-1")
        line = scope["log_line"] = RequestLine("", scope["path"], caller_id)  # the routes add to it
        if scope["method"] == "POST" and scope["path"] in _TRACED:
            parent = headers.get(b"traceparent", b"").decode("latin-1")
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
            line.set_error(KvbatonError("The gateway failed.", Code.INTERNAL))
            raise
        finally:
            route, seconds = getattr(scope.get("route"), "path", "other"), time.monotonic() - started
            line.id = scope["request_id"]
            if not line.reason and status >= 400:  # no route has said why, as when CORS refuses an origin
                line.status, line.outcome = status, "disconnected" if status == 499 else "refused"
            elif not line.reason:
                line.status = status
            has_key = b"authorization" in headers or b"x-api-key" in headers
            line.write(seconds, _level_of(scope, line.status, has_key))
            _end_span(span, line, status)
            self._requests.labels(route, status).inc()
            self._seconds.labels(route).observe(seconds)


def _level_of(scope: Scope, status: int, has_key: bool) -> int:
    """Probes, scrapers and the page would fill the log, so theirs are debug lines unless a key is wrong."""
    if scope["path"] in _POLLED:
        return logging.INFO if status == 401 and has_key else logging.DEBUG
    return logging.DEBUG if scope["method"] in ("GET", "OPTIONS") and status < 400 else logging.INFO


def _end_span(span: Span, line: RequestLine, status: int) -> None:
    if line.caller_id:
        span.set_attributes(caller_id=line.caller_id)
    if slowest := line.slowest():
        span.set_attributes(**{f"{phase}_seconds": getattr(slowest.timings, phase) for phase in PHASES})
    span.end(str(status) if status >= 500 else "", request_id=line.id, status=status)
