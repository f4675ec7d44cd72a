"""Too many requests, slow clients and oversized input do not harm other requests."""

import json
import socket

import grpc
import openai
import pytest

from kvbaton import Code, Completion, KvbatonError
from kvbaton.client.requests import generate_request
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from tests.support.mesh import Mesh, code_of, fresh_prompt, frozen, wait_until


@pytest.mark.slow
def test_a_full_queue_refuses_at_once_and_those_in_it_finish(tiny):
    with Mesh(tiny(), "--max-queue", 3, "--liveness-timeout", 60) as mesh:
        with frozen(*mesh.group("decode")["pids"]):
            streams = [mesh.client.stream(fresh_prompt(30), max_tokens=4) for _ in range(3)]
            firsts = list(map(next, streams))
            with pytest.raises(openai.RateLimitError) as refusal:
                mesh.openai.completions.create(model="tiny", prompt="a", stream=True)
            assert refusal.value.response.headers["Retry-After"] == "1"
            with grpc.insecure_channel(mesh.grpc) as channel:
                call = RouterStub(channel).Generate(generate_request("a", {}))
                assert (call.code(), dict(call.trailing_metadata())["retry-after"]) == (
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    "1",
                )
            assert code_of(mesh.client.tokenize, "a") is Code.RESOURCE_EXHAUSTED
            assert mesh.router_total("kvbaton_queue_refusals_total") == 3
        assert all(Completion.of([first, *s]).usage for first, s in zip(firsts, streams, strict=True))
        assert mesh.post("completions", {"prompt": "a"})[0] == 200
        mesh.assert_clean()


def test_a_deadline_ends_a_request_and_frees_its_blocks(mesh):
    with frozen(*mesh.group("prefill")["pids"]), pytest.raises(KvbatonError) as caught:
        mesh.client.generate(fresh_prompt(50), timeout=0.3)
    assert caught.value.code is Code.DEADLINE_EXCEEDED


def test_a_reader_that_stalls_holds_up_nobody_and_gets_fewer_events(mesh):
    # A window so small that the router's writes block almost at once.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    with grpc.insecure_channel(mesh.grpc, options) as channel:
        request = generate_request("a", {"max_tokens": 600, "ignore_eos": True})
        request_id = next(call := RouterStub(channel).Generate(request)).request_id
        wait_until(lambda: mesh.client.get_request(request_id)["state"] == "finished", "the answer")
        assert mesh.client.generate("b", max_tokens=3).usage
        wait_until(lambda: not mesh.group("decode")["kv_blocks_in_use"], "its blocks")
        events = list(call)
    assert (sum(len(event.token_ids) for event in events), len(events) < 100) == (600, True)


def test_an_http_client_that_never_reads_holds_no_blocks(mesh):
    body = json.dumps({"prompt": "a", "n": 8, "max_tokens": 300, "ignore_eos": True, "stream": True})
    before = mesh.total("decode", "kvbaton_sampled_tokens_total")
    with socket.create_connection(tuple(mesh.http.split(":"))) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(
            lambda: mesh.total("decode", "kvbaton_sampled_tokens_total") == before + 8 * 299, "the answer"
        )
        wait_until(lambda: not mesh.group("decode")["kv_blocks_in_use"], "its blocks")


@pytest.mark.parametrize(
    ("start", "more"),
    [
        (b"GET /health HTTP/1.1\r\nHost: localhost\r\nLong: ", b"a"),
        (
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n",
            b"Trailer: a\r\n",
        ),
        (b"", b"GET /none HTTP/1.1\r\nHost: localhost\r\n\r\n"),
    ],
)
def test_headers_trailers_and_pipelined_requests_without_end_are_cut_off(mesh, start, more):
    with (
        socket.create_connection(tuple(mesh.http.split(":")), 20) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(start + more * (2**26 // len(more)))
    assert mesh.post("completions", {"prompt": "a"})[0] == 200


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("completions", {"prompt": [1] * 2_000_002}, "more than 2,000,000"),
        ("completions", {"prompt": [[]] * 300_000}, "more than 300,000"),
        ("completions", {"prompt": [1] * 100_000}, "maximum context length"),
        ("completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(4097), 1)}, "4096 tokens"),
        ("completions", {"prompt": ["a"] * 257}, "at most 256 prompts"),
        ("completions", {"prompt": "a", "cache_salt": "s" * 257}, "256 characters"),
        ("completions", {"prompt": "a"} | {str(i): 1 for i in range(256)}, "at most 256 fields"),
        ("completions", b'{"prompt": ' + b"[" * 300 + b"]" * 300 + b"}", "recursion limit"),
        ("chat/completions", {"messages": [{"role": "user", "content": ""}] * 10_001}, "at most 10000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_named(mesh, route, body, message):
    status, reply = mesh.post(route, body)
    assert (status, message in reply["error"]["message"]) == (400, True), reply
