"""What a release wrote to Redis, read by today's router and gateway.

Today's tiny model may have other weights than the recorded one, and today's CPU may round differently.
So only saved tokens are compared with the release's, and new ones with what this mesh gives.
"""

import base64
import json
import re
import secrets
import struct

import openai
import pytest
import redis
from google.protobuf.json_format import ParseDict

import kvbaton
from kvbaton.common.mesh_identity import keys_digest
from kvbaton.common.settings import KeySettings
from kvbaton.protos.v1.router_pb2 import GetRequestRequest, ResumeRequest, RouterStatus
from kvbaton.protos.v1.types_pb2 import GroupInfo
from tests.compat import RELEASES
from tests.compat.records import (
    API_KEY,
    CITIES,
    LETTERS,
    PATTERN,
    as_json,
    gateways,
    keyed_router,
    next_prompts,
    reply_to,
    resumed,
    router_stub,
    weights_digest,
)
from tests.support.mesh import Process, code_of, http, wait_until


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def records(request):
    return json.loads((request.param / "redis.json").read_text())


@pytest.fixture(
    params=[file for release in RELEASES for file in release.glob("responses_and_events.json")],
    ids=lambda file: file.parent.name,
)
def later_records(request):
    """Of the releases that stored responses and events."""
    return json.loads(request.param.read_text())


@pytest.fixture
def stub(mesh):
    with router_stub(mesh.grpc) as stub:
        yield stub


@pytest.fixture
def load(mesh, stub, records):
    """Puts a record into the mesh's Redis, checks GetRequest, and returns the record and its id."""

    def load(name):
        record = records[name]
        request_id, released = record["request"]["request_id"], record["get_request"]
        fields = decoded(record)
        # A request goes on only with the weights that it began with, and this model's bytes depend on the
        # version of transformers. So the digest is replaced, and no other byte.
        recorded, digest = released["weights"].split()[0], weights_digest(mesh.model)
        assert mesh.group("decode")["fingerprint"]["weights"] == digest, (
            "Stored requests would find no group."
        )
        fields["progress"] = fields["progress"].replace(recorded.encode(), digest.encode())
        with redis.from_url(mesh.redis_url) as store:
            store.hset(record["key"], mapping=fields)
            store.expire(record["key"], 600)
        found = as_json(stub.GetRequest(GetRequestRequest(request_id=request_id)))
        assert_includes(found, released | {"weights": released["weights"].replace(recorded, digest)})
        return record, request_id

    return load


def decoded(record):
    return {name: base64.b64decode(value) for name, value in record["base64"].items()}


def assert_includes(today, released):
    """Equal, but for keys that are new."""

    def trimmed(new, old):
        if isinstance(new, dict) and isinstance(old, dict):
            return {key: trimmed(value, old[key]) for key, value in new.items() if key in old}
        if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
            return list(map(trimmed, new, old))
        return new

    assert trimmed(today, released) == released


def continued(stub, request, saved):
    """Each choice's tokens when the caller brings the request and its tokens, with no record."""
    new_id = {"request_id": secrets.token_hex(8)}
    resume = new_id | {"request": request | new_id, "received": [{"ids": ids} for ids in saved]}
    tokens = [list(ids) for ids in saved]
    for event in stub.Resume(ParseDict(resume, ResumeRequest())):
        tokens[event.choice] += event.token_ids
    return tokens


def resume_after_saved(mesh, record, request_id):
    """Checks that each choice begins with what was saved and goes on. Returns both."""
    saved = [choice["token_ids"] for choice in record["get_request"]["choices"]]
    choices = resumed(mesh.client, request_id)
    for ids, choice, released in zip(saved, choices, record["resume"], strict=True):
        assert choice["token_ids"][: len(ids)] == ids
        assert_includes(choice["tokens"][: len(ids)], released["tokens"][: len(ids)])
        assert len(choice["token_ids"]) > len(ids)
    assert mesh.client.get_request(request_id)["state"] == "finished"
    return saved, choices


@pytest.mark.parametrize("name", ["choices", "logprobs", "penalties", "stop", "grammar", "tool"])
def test_a_finished_request_gives_the_answer_that_it_gave(mesh, load, name):
    record, request_id = load(f"{name}-finished")
    assert_includes(resumed(mesh.client, request_id), record["resume"])


def test_a_cancelled_request_stays_cancelled(mesh, load):
    _, request_id = load("choices-cancelled")
    assert code_of(resumed, mesh.client, request_id) is kvbaton.Code.CANCELLED


@pytest.mark.parametrize(
    "name",
    ["choices-disconnected", "choices-running", "logprobs-running", "penalties-running", "stop-running"],
)
def test_a_request_that_was_cut_off_goes_on_with_its_parameters(mesh, stub, load, name):
    record, request_id = load(name)
    saved, choices = resume_after_saved(mesh, record, request_id)
    assert [choice["token_ids"] for choice in choices] == continued(stub, record["request"], saved)
    assert [c["finish_reason"] for c in choices] == [c["finish_reason"] for c in record["resume"]]


def test_a_stored_grammar_binds_the_rest_of_the_answer(mesh, load):
    _, (choice,) = resume_after_saved(mesh, *load("grammar-running"))
    assert re.fullmatch(PATTERN, choice["text"])


def test_a_tool_call_that_was_cut_off_is_completed(mesh, load):
    record, request_id = load("tool-running")
    _, (choice,) = resume_after_saved(mesh, record, request_id)
    (call,), (released,) = choice["tool_calls"], record["resume"][0]["tool_calls"]
    assert (call["id"], call["name"], choice["finish_reason"]) == (released["id"], "weather", "tool_calls")
    assert json.loads(call["arguments"])["city"] in CITIES


@pytest.mark.parametrize("name", ["echo-finished", "echo-running"])
def test_a_request_with_echo_is_computed_again(mesh, stub, load, name):
    """Format 1 has no scores for the prompt, so the release started again too."""
    record, request_id = load(name)
    (choice,) = resumed(mesh.client, request_id)
    assert choice["echo"]["text"] == record["resume"][0]["echo"]["text"]
    assert [token["id"] for token in choice["echo"]["tokens"]] == record["get_request"]["prompt_token_ids"]
    assert [choice["token_ids"]] == continued(stub, record["request"], [[]])


@pytest.fixture(scope="module")
def single_group(tiny):
    """The address of a decode group with no mesh token, as the recorded ones had none."""
    with Process("decode", tiny(), "--kv-blocks", 64) as group:
        yield group.wait_for(r"ready at (\S+)")[1]


def test_a_new_router_finds_a_keys_request_and_the_registered_services(
    mesh, redis_url, records, single_group
):
    keyed, group, router = records["keyed"], records["group"], records["router"]
    with redis.from_url(redis_url) as store:
        store.hset(keyed["key"], mapping=decoded(keyed))
        # The recorded group is gone. Of two values of a field the last counts, so this leads to a live one.
        moved = GroupInfo(address=single_group).SerializeToString()
        # Likewise, this makes the recorded router one of the new router's mesh.
        keys = keys_digest(KeySettings.without_env(api_key=(API_KEY,)))
        ours = RouterStatus(model=str(mesh.model), keys_digest=keys).SerializeToString()
        for entry, message, suffix in [(group, GroupInfo, moved), (router, RouterStatus, ours)]:
            value = base64.b64decode(entry["base64"])
            assert_includes(as_json(message.FromString(value)), entry["parsed"])
            store.set(entry["key"], value + suffix)
            store.sadd(entry["set"], entry["parsed"]["id"])
    with keyed_router(mesh.model, redis_url) as client:
        assert_includes(resumed(client, "keyed"), keyed["resume"])
        wait_until(lambda: client.status()["groups"], "the registered group", 10)
        assert router["parsed"]["id"] in [other["id"] for other in client.status()["routers"]]


def test_stored_responses_open_whole_go_on_and_are_deleted(mesh, redis_url, later_records):
    with redis.from_url(redis_url) as store:
        for key, fields in later_records["hashes"].items():
            store.hset(key, mapping=fields)
        for key, scores in later_records["sorted_sets"].items():
            store.zadd(key, scores)
    with gateways(mesh, redis_url) as urls:
        for record in later_records["responses"].values():  # each parent is deleted before its child is read
            key, response, prompts = record["api_key"], record["response"], record["next_prompts"]
            url, id, other_key = urls[key], response["id"], None if key else API_KEY
            assert reply_to(f"{url}/{id}", None, key) == response
            assert http(f"{urls[other_key]}/{id}", None, other_key)[0] == 404
            assert next_prompts(mesh, url, key, response) == prompts

            child = reply_to(url, LETTERS | {"previous_response_id": id, "input": "More"}, key)
            before = next_prompts(mesh, url, key, child)
            with openai.OpenAI(base_url=url.removesuffix("/responses"), api_key=key or "none") as client:
                client.responses.delete(id)
            assert http(f"{url}/{id}", None, key)[0] == 404
            assert next_prompts(mesh, url, key, child) == before
            if record is later_records["responses"]["chain-3"]:
                earlier = prompts["previous_response_id"].partition("Next")[0]
                assert before["previous_response_id"].startswith(f"{earlier}More")


def test_a_new_router_shows_the_stored_events(mesh, redis_url, later_records):
    events = later_records["events"]
    value, released = base64.b64decode(events["base64"]), events["status"]
    assert "loss" in [event["kind"] for event in released]
    # A router takes only events from before its start, and this host's clock may be behind the recording's.
    for event in released:
        value = value.replace(struct.pack("<d", event["time"]), struct.pack("<d", event["time"] / 2))
        event["time"] /= 2
    with redis.from_url(redis_url) as store:
        store.set(events["key"], value)
    with keyed_router(mesh.model, redis_url) as client:
        wait_until(lambda: len(client.status()["events"]) >= len(released), "the events", 10)
        assert_includes(client.status()["events"][: len(released)], released)
