"""Each request has one line in the default log, which says why it was refused or slow."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest

from kvbaton import Client, Code, KvbatonError
from kvbaton.common.errors import excerpt
from kvbaton.common.request_log import GATEWAY_HEADER, PHASES, gateway_proof, reason_of
from kvbaton.protos.v1.router_pb2 import GenerateRequest
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from tests.support.mesh import Mesh, code_of, fresh_prompt, frozen, http, wait_until
from tests.support.request_log import fields_of, line_of, logged, posted

KEY, SECRET = "the-key-of-alice", "confidential"
CHAT, HI = "/v1/chat/completions", [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {SECRET: {"type": "array", "uniqueItems": True}}}
TOOL = {"type": "function", "function": {"name": SECRET, "strict": True, "parameters": SCHEMA}}


@pytest.fixture(scope="module")
def keyed(tiny):
    flags = ["--api-key", KEY, "--key-name", "alice", "--key-max-requests", 1, "--log-format", "json"]
    flags += ["--prefill", 0, "--kv-blocks", 64, "--liveness-timeout", 60]
    with Mesh(tiny(), *flags, client={"api_key": KEY}) as mesh:
        yield mesh
        mesh.assert_clean()
        output = mesh.output
    assert KEY not in output
    assert all(
        json.loads(line)["service"] for line in output.partition("stops everything.\n")[2].splitlines()
    )


def test_the_line_of_an_answer_has_its_tokens_groups_and_phases(mesh):
    body = {"prompt": fresh_prompt(100), "max_tokens": 9, "ignore_eos": True}
    logged(mesh, body)
    line, text = logged(mesh, body)
    assert (line["status"], line["outcome"], line["route"]) == (200, "finished", "/v1/completions")
    counts = [line[name] for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "recoveries")]
    assert counts == [100, 96, 9, 0]
    assert line["groups"] == f"{mesh.group('decode')['id']},{mesh.group('prefill')['id']}"
    timings = json.loads(text)["timings"]
    assert {name: line[name] for name in timings} == pytest.approx(timings, abs=1)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": ["one", "two", "three"], "n": 2}),
        ("/v1/completions", {"prompt": "echoed, so not relayed", "echo": True, "stream": True}),
        (CHAT, {"messages": HI, "stream": True}),
        ("/v1/messages", {"messages": HI}),
    ],
)
def test_every_kind_of_request_has_one_line(mesh, route, body):
    line, _ = logged(mesh, body | {"max_tokens": 3, "temperature": 0}, route)
    assert (line["outcome"], line["completion_tokens"]) == ("finished", 18 if "n" in body else 3)


@pytest.mark.parametrize(
    ("route", "body", "status", "reason"),
    [
        ("/v1/completions", b'{"prompt": confidential', 400, "The body is not valid JSON."),
        ("/v1/completions", {"prompt": SECRET, "top_p": 7}, 400, "top_p must be from 0 to 1, not 7.0."),
        ("/v1/completions", {"prompt": SECRET, "n": SECRET}, 400, "n: Input should be a valid integer."),
        ("/v1/completions", {"prompt": SECRET * 999}, 400, "maximum context length"),
        (
            "/v1/completions",
            {"prompt": "a", "model": f"it's \"{SECRET}"},
            404,
            "The model ... does not exist.",
        ),
        ("/v1/completions", {"prompt": "a", "guided_regex": f"({SECRET}"}, 400, "constraint cannot be used."),
        ("/v1/completions", b" " * (33 << 20), 413, "The body is over 32 MiB."),
        (CHAT, {"messages": [{"role": SECRET, "content": "a"}]}, 400, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": SECRET * 9}]}]}, 400, "the type ..."),
        (CHAT, {"messages": HI, "tools": [TOOL], "tool_choice": "required"}, 400, "has a constraint."),
        ("/v2/chat", {}, 404, "Not Found."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_its_reason_without_the_text_of_the_request(mesh, route, body, status, reason):
    line, _ = logged(mesh, body, route)
    assert (line["status"], line["outcome"], line["route"]) == (status, "refused", route)
    assert reason in line["reason"]
    assert SECRET not in mesh.output


@pytest.mark.parametrize(
    "text", [f"'\"{SECRET}", f"\\' {SECRET}\\", f"a: '{SECRET}" * 9, {"a": [SECRET] * 9}]
)
def test_no_quoting_gets_a_value_into_a_reason(text):
    for code in (Code.INVALID_ARGUMENT, Code.NOT_FOUND):
        reason = reason_of(KvbatonError(f"This model's role {excerpt(text)} is unknown.", code))
        assert (reason.startswith("This model's role "), SECRET[:4] in reason) == (True, False)


def test_a_template_s_own_words_are_left_out_of_a_reason():
    error = KvbatonError(f"The model's chat template refuses these messages: {SECRET}", param="messages")
    assert reason_of(error) == "The model's chat template refuses these messages."


def test_a_caller_cannot_forge_a_line_or_a_field(mesh):
    forged = '" status=200\n00:00:00 gateway-0 INFO request id=forged\x1b[2K\u2028'
    code_of(mesh.client.generate, "a", request_id=f"bad-id{forged}")
    assert line_of(mesh, "bad-id")["id"] == f"bad-id{forged}"
    with closing(HTTPConnection(mesh.http)) as connection:
        connection.request(
            "GET", "/a%0Aforged", headers={"X-Request-Id": 'long" status=200 \x85' + "x" * 999}
        )
        line = line_of(mesh, connection.getresponse().headers["x-request-id"])
    assert (line["status"], line["route"], len(line["caller_id"])) == (404, "/a\nforged", 128)
    assert not re.search("^(00:00:00 gateway-0|forged)|[\x1b\x85\u2028]", mesh.output, re.MULTILINE)


def test_a_request_that_was_given_up_in_the_queue_says_so_and_names_the_group(mesh):
    prefill = mesh.group("prefill")
    with frozen(prefill["pids"][0]):
        with posted(mesh, {"prompt": fresh_prompt(100)}) as (id, _):
            wait_until(lambda: mesh.group("decode")["kv_blocks_in_use"], "its reservation")
            since = mesh.client.status()["time"]
            wait_until(lambda: mesh.client.status()["time"] > since + 1, "a second in the queue")
        line = line_of(mesh, id)
    assert (line["status"], line["outcome"], line["completion_tokens"]) == (499, "disconnected", 0)
    assert [phase for phase in PHASES if line[f"{phase}_ms"]] == ["queue"]
    assert (line["queue_ms"] > 900, prefill["id"] in line["groups"]) == (True, True)


def test_polls_are_not_logged(mesh):
    for route in ("health", "status", "metrics", "metrics/targets", "", "page.js", "v1/models"):
        assert http(f"http://{mesh.http}/{route}")[0] == 200
    logged(mesh, {"prompt": "a"})
    routes = {fields_of(line).get("route") for line in mesh.output.splitlines()}
    assert not routes & {"/health", "/status", "/metrics", "/metrics/targets", "/", "/page.js"}


@pytest.mark.slow
def test_a_key_s_refusals_are_logged_as_json_with_its_name(keyed):
    line, _ = logged(keyed, {"prompt": "a"}, key=f"{KEY}-not")
    assert (line["status"], line["level"], "key" in line) == (401, "info", False)
    assert line["reason"].startswith("The API key is wrong.")
    assert logged(keyed, b"{", key=KEY)[0]["key"] == "alice"
    decode = keyed.group("decode")
    with frozen(decode["pids"][0]) as thaw, posted(keyed, {"prompt": "a"}, key=KEY) as (first, connection):
        wait_until(lambda: keyed.routers()[0]["running"], "the first request")
        line, _ = logged(keyed, {"prompt": "b"}, key=KEY)
        thaw()
        connection.getresponse().read()
    assert (line["status"], line["key"]) == (429, "alice")
    assert line["reason"].startswith("This key may have 1 requests in progress.")
    assert line_of(keyed, first)["groups"] == [decode["id"]]


@pytest.mark.slow
def test_a_router_logs_grpc_calls_even_if_they_claim_to_be_a_gateway_s(keyed):
    metadata = [("authorization", f"Bearer {KEY}"), (GATEWAY_HEADER, gateway_proof(None))]
    with grpc.insecure_channel(keyed.grpc) as channel:
        request = GenerateRequest(text="Hi", sampling={"max_tokens": 2, "ignore_eos": True})
        first, *_ = RouterStub(channel).Generate(request, metadata=[*metadata, ("x-request-id", "by-grpc")])
    line = line_of(keyed, "by-grpc")
    assert (line["id"], line["key"], line["completion_tokens"]) == (first.request_id, "alice", 2)
    assert line["service"].startswith("router-")
    with Client(keyed.grpc, api_key="wrong") as client:
        code_of(client.generate, "a")
    keyed.wait_for('"route": "/kvbaton.v1.Router/Generate", "status": 401')
