"""Tracing: spans that follow a request across the services. Start at `start_span`, below.

Spans record nothing until `export_traces` is called. span.py has their interface, and otel.py exports them.
"""

from collections.abc import Callable
from importlib.util import find_spec

from kvbaton.common.errors import KvbatonError
from kvbaton.common.tracing.span import Span

__all__ = ["UNTRACED", "Span", "export_traces", "require_exporter", "start_span"]

UNTRACED = Span()
_start: Callable[[str, str], Span] | None = None


def start_span(name: str, traceparent: str) -> Span:
    """Even a service that exports no traces forwards its caller's traceparent."""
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
