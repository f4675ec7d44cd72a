"""Spans that follow a request across the services. They do nothing until `export_traces` is called."""

from collections.abc import Callable
from importlib.util import find_spec

from kvbaton.common.errors import KvbatonError
from kvbaton.common.tracing.span import Span

__all__ = ["UNTRACED", "Span", "export_traces", "require_exporter", "start_span"]

UNTRACED = Span()
_start: Callable[[str, str], Span] | None = None


def start_span(name: str, traceparent: str) -> Span:
    """A service that exports nothing still passes its caller's trace on."""
    parent = traceparent[:256]
    return _start(name, parent) if _start else Span(parent)


def require_exporter() -> None:
    if not all(map(find_spec, ["opentelemetry", "opentelemetry.sdk", "opentelemetry.exporter"])):
        raise KvbatonError(
            "--otlp-traces-endpoint needs the otel extra. "
            "Run: pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-grpc"
        )


def export_traces(endpoint: str | None, service_id: str) -> None:
    global _start
    if endpoint:
        require_exporter()
        from kvbaton.common.tracing.otel import Exporter

        _start = Exporter(endpoint, service_id).start_span
