"""Exports spans through OpenTelemetry. No other module imports that library."""

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvbaton.common.tracing.span import Span, Value

_W3C = TraceContextTextMapPropagator()


class Exporter:
    """A thread sends spans in batches, and drops them while the collector is unreachable."""

    def __init__(self, endpoint: str, service_id: str) -> None:
        kind = service_id.partition("-")[0]
        names = {"service.name": f"kvbaton-{kind}", "service.instance.id": service_id}
        provider = TracerProvider(resource=Resource.create(names))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = provider.get_tracer("kvbaton")

    def start_span(self, name: str, traceparent: str) -> Span:
        """A traceparent that is empty or malformed starts a new trace."""
        return _Span(self._tracer.start_span(name, _W3C.extract({"traceparent": traceparent})))


class _Span(Span):
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        super().__init__(carrier.get("traceparent", ""))

    def add_event(self, name: str, **attributes: Value) -> None:
        self._span.add_event(name, attributes)

    def set_attributes(self, **attributes: Value) -> None:
        self._span.set_attributes(attributes)

    def end(self, failure: str = "", **attributes: Value) -> None:
        self._span.set_attributes(attributes)
        if failure:
            self._span.set_status(trace.StatusCode.ERROR, failure)
        self._span.end()
