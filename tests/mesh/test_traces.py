"""Traces, as an OTLP collector receives them."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from kvbaton.protos.v1.router_pb2 import GenerateRequest
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from tests.support.mesh import Mesh, Process, frozen, wait_until

pytestmark = pytest.mark.slow
PROMPT = "a private matter " * 4


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            service = attributes(batch.resource)["service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, id, count):
        def spans():
            found = {(service, span.name): span for service, span in self.spans if span.trace_id.hex() == id}
            return len(found) == count and found

        return wait_until(spans, f"{count} spans")


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def test_a_trace_follows_a_request_through_every_service(tiny):
    server, collector = grpc.server(ThreadPoolExecutor(2)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    flags = ["--otlp-traces-endpoint", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"]
    server.start()
    with Mesh(tiny(), *flags, "--kv-blocks", 64, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as mesh:

        def complete(traceparent, gateway=mesh.http):
            body = json.dumps({"prompt": PROMPT, "ignore_eos": True}).encode()
            with urlopen(
                Request(f"http://{gateway}/v1/completions", body, {"traceparent": traceparent})
            ) as r:
                return json.load(r)

        reply = complete(f"00-{'a' * 32}-{'b' * 16}-01")
        spans = collector.trace("a" * 32, 5)
        names = {span.span_id.hex(): name for (_, name), span in spans.items()} | {"b" * 16: "the caller"}
        assert {key: names[span.parent_span_id.hex()] for key, span in spans.items()} == {
            ("kvbaton-gateway", "POST /v1/completions"): "the caller",
            ("kvbaton-router", "generate"): "POST /v1/completions",
            ("kvbaton-prefill", "prefill"): "generate",
            ("kvbaton-decode", "decode"): "generate",
            ("kvbaton-decode", "pull KV"): "decode",
        }
        routed = attributes(spans["kvbaton-router", "generate"])
        assert (routed["request_id"], routed["completion_tokens"]) == (reply["id"], 16)
        assert 1000 * routed["prefill_seconds"] == pytest.approx(reply["timings"]["prefill_ms"], abs=0.01)
        served = attributes(spans["kvbaton-gateway", "POST /v1/completions"])
        assert (routed["failover_seconds"], served["failover_seconds"]) == (0, 0)
        assert attributes(spans["kvbaton-decode", "pull KV"])["bytes"] == mesh.received()
        assert "private" not in repr(collector.spans)

        with grpc.insecure_channel(mesh.grpc) as channel:
            request = GenerateRequest(text="Hi", sampling={"max_tokens": 2})
            list(
                RouterStub(channel).Generate(
                    request, metadata=[("traceparent", f"00-{'c' * 32}-{'d' * 16}-01")]
                )
            )
        assert collector.trace("c" * 32, 2)["kvbaton-router", "generate"].parent_span_id.hex() == "d" * 16

        with Process("gateway", "--port", 0, "--address", mesh.grpc) as untraced:
            complete(f"00-{'e' * 32}-{'f' * 16}-01", untraced.wait_for(r"ready at (\S+)")[1])
        wait_until(
            lambda: any(span.parent_span_id.hex() == "f" * 16 for _, span in collector.spans), "a span"
        )

        with frozen((victim := mesh.group("decode"))["pids"][0]), ThreadPoolExecutor(1) as pool:
            answering = pool.submit(complete, f"00-{'1' * 32}-{'2' * 16}-01")
            wait_until(lambda: mesh.routers()[0]["running"], "the request")
            os.kill(victim["pids"][0], signal.SIGKILL)
        lost = answering.result()["timings"]["failover_ms"]
        (routed,) = wait_until(
            lambda: [s for _, s in collector.spans if (s.trace_id.hex(), s.name) == ("1" * 32, "generate")],
            "the router's span",
        )
        assert 0 < 1000 * attributes(routed)["failover_seconds"] == pytest.approx(lost, abs=0.01)
        assert [attributes(event) for event in routed.events] == [{"group": victim["id"]}]

        server.stop(None).wait()
        assert complete("nonsense \xff")["usage"]["completion_tokens"] == 16
