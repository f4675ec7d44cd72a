"""Prometheus metrics over HTTP, for the services that have no HTTP server of their own."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, start_http_server

from kvbaton.common.addresses import bind

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128)


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


@contextmanager
def serve_metrics(registry: CollectorRegistry, host: str, port: int) -> Iterator[int]:
    """Yields the port."""
    bind(host, port, "--metrics-port").close()
    server, _ = start_http_server(port, host, registry)
    vars(server)["RequestHandlerClass"].timeout = 10  # seconds, or an idle connection would stay forever
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
