"""A request that costs much, or that crashes a library, harms no other."""

import json
import resource
import socket
from contextlib import ExitStack, suppress

import openai
import psutil
import pytest

from kvbaton import Code, KvbatonError
from kvbaton.common import limits
from tests.support.costly import SLOW_REGEX, chained_schema, half_sent
from tests.support.faults import LONG, assert_undisturbed, start_stream
from tests.support.mesh import Mesh, Process, code_of, fresh_prompt, http, metric, wait_until

pytestmark = pytest.mark.slow
HI = [{"role": "user", "content": "Hi"}]


def connect(stack, address, data=b""):
    connection = stack.enter_context(socket.create_connection(tuple(address.split(":")), 20))
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


def posting(body):
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(data),
        data,
    )


def test_a_schema_that_crashes_its_compiler_is_refused(mesh):
    services, schema = mesh.services(), chained_schema(1500)
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    stream, events = start_stream(mesh.client, prompt := fresh_prompt(30), **LONG)
    for param, value in {"guided_json": schema, "response_format": response_format}.items():
        status, reply = mesh.post("chat/completions", {"messages": HI, param: value})
        assert (status, reply["error"]["param"], "nests too deeply" in str(reply)) == (400, param, True)
    assert_undisturbed(mesh, prompt, LONG, [*events, *stream])
    assert mesh.services() == services


def test_slow_constraints_hold_up_no_other_and_stop_when_their_callers_leave(mesh):
    def slow_workers():
        with suppress(psutil.NoSuchProcess):
            return [p for p in psutil.Process(mesh.routers()[0]["pid"]).children(True) if p.nice() > own]

    own = psutil.Process().nice()
    with ExitStack() as stack:
        for number in range(16):
            connect(stack, mesh.http, posting({"prompt": "a", "guided_regex": f"{SLOW_REGEX}{number}"}))
        wait_until(slow_workers, "a slow compilation")
        assert mesh.client.generate("a", choice=["yes", "no"]).text in ("yes", "no")
        assert mesh.router_total("kvbaton_queued_requests")
    wait_until(
        lambda: slow_workers() == [] and not mesh.router_total("kvbaton_queued_requests"), "the end", 3
    )


def test_a_grammar_over_grpc_has_the_same_limit(mesh):
    with pytest.raises(KvbatonError, match="over 1,048,576 characters"):
        mesh.client.generate("a", grammar='start: "a"' + " " * limits.MAX_GRAMMAR_LENGTH)


def test_a_constraint_goes_on_when_its_groups_sandbox_is_killed(mesh):
    options = LONG | {"regex": "[a-z]{600}", "max_tokens": 600}
    stream, events = start_stream(mesh.client, prompt := fresh_prompt(30), **options)
    for process in psutil.Process(mesh.group("decode")["pids"][0]).children(recursive=True):
        process.kill()
    assert_undisturbed(mesh, prompt, options, [*events, *stream])


def test_a_huge_chat_of_special_tokens_is_refused_before_it_is_expanded(mesh):
    status, reply = mesh.post(
        "chat/completions", {"messages": [{"role": "user", "content": "<eot>" * 6_000_000}]}
    )
    assert (status, "bytes" in reply["error"]["message"]) == (400, True)


def test_a_large_reply_is_whole_and_a_larger_one_is_refused(mesh):
    body = {"prompt": [prompt := fresh_prompt(370)], "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
    one = mesh.post("completions", body | {"n": 1})[1]["choices"][0]
    choices = mesh.post("completions", body | {"n": 24})[1]["choices"]
    assert choices == [one | {"index": index} for index in range(24)]
    assert len(one["logprobs"]["top_logprobs"]) == 370
    status, reply = mesh.post("completions", body | {"prompt": [prompt] * 5})
    assert (status, "4,000,000 logprobs" in reply["error"]["message"]) == (400, True)


def test_many_choices_give_way_to_a_small_request_and_keep_their_tokens(mesh):
    options = LONG | {"n": 128, "max_tokens": 40}
    stream, events = start_stream(mesh.client, prompt := fresh_prompt(4), **options)
    assert mesh.post("completions", {"prompt": fresh_prompt(40), "max_tokens": 2})[0] == 200
    assert mesh.client.get_request(events[0].request_id)["state"] == "running"
    assert_undisturbed(mesh, prompt, options, [*events, *stream])


def test_priority_reaches_the_groups_from_every_interface(mesh):
    answer = mesh.openai.completions.create(model="tiny", prompt="a", extra_body={"priority": -3})
    ids = [answer.id, mesh.client.generate("a", max_tokens=1, priority=-3).request_id]
    assert [mesh.client.get_request(id)["sampling"]["priority"] for id in ids] == [-3, -3]


def test_half_sent_bodies_are_bounded_together_and_keep_no_small_one_out(mesh):
    with ExitStack() as stack:
        connections = [connect(stack, mesh.http, half_sent(31 << 20)) for _ in range(12)]
        assert mesh.post("completions", {"prompt": "a"})[0] == 200
        wait_until(lambda: metric(mesh.http, "kvbaton_http_requests_total", status="429") == 4, "refusals")
        assert b" 429 " in connections[0].recv(100)


def test_idle_connections_beyond_the_limit_on_files_are_closed_for_new_ones(mesh):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Process("gateway", "--port", 0, "--address", mesh.grpc) as gateway, ExitStack() as stack:
        address = gateway.wait_for(r"ready at (\S+)")[1]
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        client = mesh.openai.with_options(base_url=f"http://{address}/v1")
        request = {"model": "tiny", "prompt": "a", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
        next(chunks := iter(client.completions.create(**request, stream=True)))
        for _ in range(1100):
            connect(stack, address)
        assert b" 200 " in connect(stack, address, posting({"prompt": "a"})).recv(100)
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert gateway.output.count("At the limit of 768 connections") == 1
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (3, 1024))
        gateway.wait_for("New connections fail: Too many open files")


def test_a_router_that_runs_out_of_files_says_so_and_recovers(mesh):
    pid = mesh.routers()[0]["pid"]
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    try:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, before[1]))
        with socket.create_connection(tuple(mesh.grpc.split(":")), 20):
            mesh.wait_for("File descriptor limit reached")
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
    assert (mesh.client.generate("a", choice=["yes"]).text, mesh.routers()[0]["pid"]) == ("yes", pid)


def test_a_key_at_a_limit_gets_429_and_its_metrics_do_not_show_it(tiny):
    flags = [
        "--prefill",
        0,
        "--api-key",
        "secret-a",
        "--api-key",
        "secret-b",
        "--key-name",
        "a",
        "--key-name",
        "b",
    ]
    flags += ["--key-max-requests", 1, "--key-tokens-per-minute", 0, "--key-tokens-per-minute", 60]
    with Mesh(tiny(), *flags, client={"api_key": "secret-a"}) as mesh:
        stream, _ = start_stream(mesh.client, "a", **LONG | {"max_tokens": 8000})
        assert code_of(mesh.client.generate, "a") is Code.RESOURCE_EXHAUSTED
        create = mesh.openai.with_options(api_key="secret-b").completions.create
        create(model="tiny", prompt=fresh_prompt(99), max_tokens=1)
        with pytest.raises(openai.RateLimitError, match="60 tokens a minute") as refusal:
            create(model="tiny", prompt="a")
        assert 20 < int(refusal.value.response.headers["Retry-After"]) <= 40
        assert mesh.router_total("kvbaton_key_tokens_total", key="b") == 100
        assert mesh.router_total("kvbaton_key_requests_total", key="a", outcome="refused") == 1
        assert mesh.router_total("kvbaton_key_running_requests", key="a") == 1
        assert "secret" not in http(f"http://{mesh.routers()[0]['metrics_address']}/metrics")[1]
        stream.close()
