"""Spans that follow a request across the services. They do nothing until `export_traces` is called."""

from collections.abc import Callable
from importlib.util import find_spec

from kvbaton.common.errors import KvbatonError

Value = str | int | float


class Span:
    """Attributes never hold a prompt, an answer or a key."""

    def __init__(self, traceparent: str = "") -> None:
        self.traceparent = traceparent  # names it to its children, in any process

    def note(self, event: str, **attributes: Value) -> None:
        pass

    def end(self, failure: str = "", **attributes: Value) -> None:
        pass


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
        from kvbaton.common.otel import Exporter

        _start = Exporter(endpoint, service_id).start_span
