"""A stream outlives its router, and a request has one owner at a time."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import grpc
import openai
import pytest
import redis

from kvbaton import AsyncClient, Client, Code, Completion, KvbatonError
from kvbaton.client.requests import generate_request
from kvbaton.protos.v1.router_pb2 import RequestRecord, ResumeRequest, TokenIds
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from tests.support.faults import (
    LONG,
    SAMPLED,
    SIGNALS,
    assert_undisturbed,
    busy_group,
    signalled,
    start_stream,
)
from tests.support.mesh import KVBATON, Mesh, Process, alive, code_of, fresh_prompt, frozen, http, wait_until

pytestmark = pytest.mark.slow
RESUMED = "kvbaton_resumed_requests_total"

CRASH_ON_POISON = """
import os, sys
if "serve" in sys.orig_argv:  # the routers are its forks
    from kvbaton.router.requests.dispatcher import Dispatcher
    add = Dispatcher.add
    Dispatcher.add = lambda self, request: os._exit(70) if request.prompt == [66] else add(self, request)
"""


def owner(mesh):
    return wait_until(lambda: next((r["pid"] for r in mesh.routers() if r["running"]), None), "a busy router")


@pytest.mark.parametrize("number", [*SIGNALS, signal.SIGTERM])
def test_a_client_that_was_given_one_router_resumes_on_another(spare, number):
    with Client(spare.grpc) as client:
        options = LONG | {"n": 2, "seed": None}
        stream, events = start_stream(client, prompt := fresh_prompt(60), **options)
        with signalled(owner(spare), number):
            events += stream
            assert client.get_request(events[0].request_id)["epoch"] > 1
    assert_undisturbed(spare, prompt, options | {"seed": events[0].seed}, events)


async def test_the_async_client_resumes_too(spare):
    async with AsyncClient(spare.grpc) as client:
        stream = client.stream(prompt := fresh_prompt(60), **LONG)
        events = [await anext(stream) for _ in range(3)]
        os.kill(owner(spare), signal.SIGKILL)
        events += [event async for event in stream]
    assert_undisturbed(spare, prompt, LONG, events)


@pytest.mark.parametrize("number", SIGNALS)
def test_an_openai_client_notices_nothing(spare, number):
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Hi"}],
        "seed": 3,
        "max_tokens": 2000,
    }
    request["extra_body"] = {"ignore_eos": True}
    chunks = iter(spare.openai.chat.completions.create(**request, stream=True))
    text = next(chunks).choices[0].delta.content
    with signalled(owner(spare), number):
        text += "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == spare.openai.chat.completions.create(**request).choices[0].message.content


def test_responses_and_messages_go_on_through_the_loss_of_a_router_and_a_group(spare):
    options = {"seed": 3, "ignore_eos": True, "logit_bias": dict.fromkeys(b"abc", 100)}
    chat = [{"role": "user", "content": "Hi"}]
    request = {"model": "tiny", "extra_body": options, "stream": True}
    with anthropic.Anthropic(base_url=f"http://{spare.http}", api_key="none", max_retries=0) as client:
        message = client.messages.create(messages=chat, max_tokens=1200, **request)
        response = spare.openai.responses.create(input=chat, max_output_tokens=1200, **request)
        for pid in (owner(spare), busy_group(spare, "decode")["pids"][0]):
            os.kill(pid, signal.SIGKILL)
        text, events = (
            "".join(e.delta.text for e in message if e.type == "content_block_delta"),
            list(response),
        )
    assert text == "".join(event.delta for event in events if event.type.endswith("text.delta"))
    assert text == spare.openai.responses.retrieve(events[0].response.id).output_text
    assert text == spare.client.generate(chat, max_tokens=1200, **options).text
    assert spare.client.get_request(events[0].response.id)["epoch"] > 1


def test_a_resume_by_id_takes_the_request_from_its_router(spare):
    first, second = (router["address"] for router in spare.routers())
    with Client(first) as one, Client(second) as other:
        options = LONG | {"request_id": "taken-over", "max_tokens": 3000}
        stream, _ = start_stream(one, prompt := fresh_prompt(60), **options)
        assert code_of(other.generate, prompt, **options) is Code.ALREADY_EXISTS
        events = list(other.resume("taken-over"))
        assert code_of(list, stream) is Code.ABORTED
        assert_undisturbed(spare, prompt, options, events)

        wait_until(lambda: one.get_request("taken-over")["state"] == "finished", "the journal")
        sampled = spare.total(None, "kvbaton_sampled_tokens_total")
        assert code_of(one.generate, prompt, **options) is Code.ALREADY_EXISTS
        assert Completion.of(one.resume("taken-over")).choices == Completion.of(events).choices
        assert spare.total(None, "kvbaton_sampled_tokens_total") == sampled
        assert code_of(list, one.resume("unheard-of")) is Code.NOT_FOUND


def test_cancel_is_final_through_any_router(spare):
    first, second = (router["address"] for router in spare.routers())
    with Client(first) as one, Client(second) as other:
        stream, events = start_stream(one, fresh_prompt(60), **LONG | {"max_tokens": 3000})
        other.cancel(events[0].request_id)
        assert code_of(list, stream) is Code.CANCELLED
        assert {code_of(list, client.resume(events[0].request_id)) for client in (one, other)} == {
            Code.CANCELLED
        }


def test_a_late_resume_does_not_take_the_request_back(spare):
    _, events = start_stream(spare.client, fresh_prompt(60), **LONG)
    with grpc.insecure_channel(spare.routers()[1]["address"]) as channel:

        def resume(epoch):
            return next(
                RouterStub(channel).Resume(ResumeRequest(request_id=events[0].request_id, epoch=epoch))
            )

        assert resume(2).epoch == 3
        with pytest.raises(grpc.RpcError) as caught:
            resume(1)
    assert caught.value.code() is grpc.StatusCode.ABORTED


def test_with_no_redis_and_one_router_the_caller_brings_all_that_is_needed(tiny, tmp_path):
    with Mesh(tiny(), "--prefill", 0, env={"PATH": str(tmp_path)}) as mesh:
        stream, events = start_stream(mesh.client, prompt := fresh_prompt(60), **LONG)
        os.kill(owner(mesh), signal.SIGKILL)
        assert_undisturbed(mesh, prompt, LONG, [*events, *stream])
        assert mesh.router_total(RESUMED) == 1

        options = SAMPLED | {"max_tokens": 9, "ignore_eos": True}
        tokens = mesh.client.generate(prompt, **options).choices[0].token_ids
        with grpc.insecure_channel(mesh.grpc) as channel:

            def rest(*received):
                request = generate_request(prompt, options)
                choices = [TokenIds(ids=ids) for ids in received]
                return list(
                    RouterStub(channel).Resume(
                        ResumeRequest(request_id="a", request=request, received=choices)
                    )
                )

            assert [token for event in rest(tokens[:4]) for token in event.token_ids] == tokens[4:]
            assert [event.usage.completion_tokens for event in rest(tokens)] == [0, 9]
            for bad in ([[259]], [[1], [1]], [[1] * 10]):
                with pytest.raises(grpc.RpcError) as caught:
                    rest(*bad)
                assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("lost", ["router", "decode"])
def test_a_constraint_and_its_tool_calls_go_on_where_they_were(spare, lost):
    digits = {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 9},
        "minItems": 300,
        "maxItems": 300,
    }
    schema = {"properties": {"digits": digits}, "required": ["digits"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "count", "parameters": schema}}
    options = SAMPLED | {"n": 2, "top_logprobs": 2, "tools": [tool], "tool_choice": tool}
    with Client(spare.grpc) as client:
        stream, events = start_stream(client, chat := [{"role": "user", "content": lost}], **options)
        while not events[-1].tool_calls or events[-1].offset < 100:
            events.append(next(stream))
        os.kill(owner(spare) if lost == "router" else busy_group(spare, "decode")["pids"][0], signal.SIGKILL)
        events += stream
    for choice in Completion.of(events).choices:
        (call,) = choice.tool_calls
        assert (len(json.loads(call.arguments)["digits"]), choice.finish_reason) == (300, "tool_calls")
    assert_undisturbed(spare, chat, options, events)


def test_a_request_that_crashes_routers_is_given_up_and_nobody_sends_it_again(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_POISON)
    with Mesh(
        tiny(), "--prefill", 0, "--routers", 2, command=KVBATON, env={"PYTHONPATH": str(tmp_path)}
    ) as mesh:
        stream, events = start_stream(mesh.client, [1], **LONG)
        with pytest.raises(openai.InternalServerError, match="crashed 2 routers") as caught:
            mesh.openai.with_options(max_retries=2).completions.create(model="tiny", prompt=[66])
        assert_undisturbed(mesh, [1], LONG, [*events, *stream])
        mesh.wait_until_whole(1, 2)
        assert code_of(list, mesh.client.resume(caught.value.request_id)) is Code.INTERNAL
        assert mesh.output.count("exited with status 70") == 4


def test_a_gateway_goes_back_to_its_own_router(spare):
    first, second = spare.routers()
    with Process("gateway", "--port", 0, "--address", f"{first['address']},{second['address']}") as gateway:
        url = "http://" + gateway.wait_for(r"ready at (\S+)")[1] + "/status"

        def answering():
            return json.loads(http(url)[1])["routers"][0]["address"]

        with signalled(first["pid"], signal.SIGKILL):
            assert answering() == second["address"]
        wait_until(lambda: answering() == first["address"], "the return")


def test_a_terminated_gateway_finishes_its_streams_through_another_router(spare):
    """As when a pod that holds both is deleted."""
    first, second = spare.routers()
    with Process("gateway", "--port", 0, "--address", f"{first['address']},{second['address']}") as gateway:
        address = gateway.wait_for(r"ready at (\S+)")[1]
        request = {"model": "tiny", "prompt": "Hi", "seed": 3, "max_tokens": 2000}
        request["extra_body"] = {"ignore_eos": True}
        client = spare.openai.with_options(base_url=f"http://{address}/v1")
        chunks = iter(client.completions.create(**request, stream=True))
        text = next(chunks).choices[0].text
        gateway.process.terminate()
        os.kill(first["pid"], signal.SIGTERM)
        text += "".join(chunk.choices[0].text for chunk in chunks)
        assert gateway.process.wait(10) == 0
    assert text == spare.openai.completions.create(**request).choices[0].text


def test_stopping_routers_cleanly_is_never_blamed_on_a_queued_request(tiny):
    flags = [
        "--routers",
        2,
        "--prefill",
        0,
        "--kv-blocks",
        64,
        "--liveness-timeout",
        60,
        "--recovery-timeout",
        60,
    ]
    with Mesh(tiny(), *flags) as mesh, ThreadPoolExecutor() as pool, Client(mesh.grpc) as client:

        def routers_with_both():
            with suppress(KvbatonError):
                busy = [router for router in mesh.routers() if router["running"]]
                return sum(router["running"] for router in busy) == 2 and [router["pid"] for router in busy]

        expected = client.generate("Hi", max_tokens=5, seed=1).text
        request = {"prompt": "Hi", "max_tokens": 5, "seed": 1}
        with frozen(*mesh.group("decode")["pids"]):  # so that the requests get no token
            over_http = pool.submit(mesh.post, "completions", request)
            over_grpc = pool.submit(client.generate, **request)
            for number in [signal.SIGTERM, signal.SIGINT] * 3:
                for pid in (busy := wait_until(routers_with_both, "both requests to be resumed")):
                    os.kill(pid, number)
                wait_until(lambda: not any(map(alive, busy)), "their exits")
        assert (over_http.result()[1]["choices"][0]["text"], over_grpc.result().text) == (expected, expected)


def test_a_group_that_is_stopped_at_once_is_not_counted_as_crashed(spare):
    stream, events = start_stream(spare.client, prompt := fresh_prompt(60), **LONG)
    os.kill((group := busy_group(spare, "decode"))["pids"][0], signal.SIGINT)
    assert_undisturbed(spare, prompt, LONG, [*events, *stream])

    def kinds():
        return [event["kind"] for event in spare.client.status()["events"] if event["id"] == group["id"]]

    wait_until(lambda: kinds()[-2:] == ["drain", "drain"], "the group to have drained")


@pytest.mark.parametrize("agreed", [6, 3])
def test_a_logprob_that_the_journal_lacks_is_absent(spare, agreed):
    """The caller has more tokens than the journal, and differs from it after `agreed`."""
    options = SAMPLED | {"max_tokens": 6, "ignore_eos": True, "top_logprobs": 1}
    (true,) = spare.client.generate(prompt := fresh_prompt(20), **options).choices
    id, received = f"unscored-{agreed}", true.token_ids[:agreed] + [(true.token_ids[3] + 1) % 256] * 3
    spare.client.generate(prompt, **options, request_id=f"journalled-{id}")
    with redis.from_url(spare.redis_url) as store:  # as if its router had died after six tokens
        key = f"kvbaton:v1:request:journalled-{id}"
        wait_until(
            lambda: len(RequestRecord.FromString(store.hget(key, "progress")).choices[0].scores) == 6, id
        )
        longer = RequestRecord(request_id=id, sampling={"max_tokens": 12}).SerializeToString()
        fields = store.hgetall(key)
        store.hset(f"kvbaton:v1:request:{id}", mapping=fields | {b"request": fields[b"request"] + longer})
    with grpc.insecure_channel(spare.grpc) as channel:
        list(RouterStub(channel).Resume(ResumeRequest(request_id=id, received=[TokenIds(ids=received)])))
    (record,), (again,) = (
        spare.client.get_request(id)["choices"],
        Completion.of(spare.client.resume(id)).choices,
    )
    for logprobs in (record["logprobs"], again.logprobs, [token.logprob for token in again.tokens]):
        assert logprobs[: agreed + 3] == [*true.logprobs[:agreed], None, None, None]
        assert all(logprob < 0 for logprob in logprobs[agreed + 3 :])
    assert [len(token.top) for token in again.tokens] == [1] * agreed + [0] * 3 + [1] * (9 - agreed)
