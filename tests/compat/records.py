"""Has the installed kvbaton write to Redis, and notes what it wrote and how it reads that back."""

import base64
import dataclasses
import hashlib
import json
import os
import signal
import time
from contextlib import contextmanager, suppress

import grpc
import redis
from google.protobuf.json_format import MessageToDict, ParseDict

import kvbaton
from kvbaton.protos.v1.router_pb2 import GenerateRequest, GetRequestRequest, RouterStatus
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from kvbaton.protos.v1.types_pb2 import GroupInfo
from tests.support.mesh import Process, free_port, frozen, http, wait_until

API_KEY = "a-test-key"
READY = r"ready at (\S+)"
SAVED = 8  # tokens of each choice, at least, before an answer is cut off
PATTERN = "[a-f]{20}-[0-9]{20}"
CITIES = ["Oslo", "Lima"]
CITY = {"properties": {"city": {"enum": CITIES}}, "required": ["city"], "additionalProperties": False}
TOOL = json.dumps({"type": "function", "function": {"name": "weather", "parameters": CITY}})
QUESTION = [{"role": "user", "content": "Rain?"}]


def text(**sampling):
    return {"text": "Once", "sampling": {"seed": 7, "max_tokens": 32, "ignore_eos": True} | sampling}


REQUESTS = {
    "choices": text(n=3, temperature=0.8, top_k=50, top_p=0.9, min_p=0.01, cache_salt="salt"),
    "logprobs": text(max_tokens=20, logprobs=True, top_logprobs=2),
    "penalties": text(presence_penalty=1.5, frequency_penalty=-0.5, repetition_penalty=1.7),
    # Of "a" and "b" alone, so that any weights come to the stop string.
    "stop": text(max_tokens=500, min_tokens=24, stop=["ab"], stop_token_ids=[0], logit_bias={97: 30, 98: 30}),
    "grammar": text(max_tokens=50, ignore_eos=False, regex=PATTERN),
    "tool": {
        "chat": {
            "messages": QUESTION,
            "tools": [TOOL],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
        "sampling": {"seed": 7, "max_tokens": 200},
    },
    "echo": text(max_tokens=20, echo=True, logprobs=True),
}
# A record stays "running" if its router dies.
CASES = [(name, state) for name in REQUESTS for state in ("finished", "running")]
CASES += [("choices", "disconnected"), ("choices", "cancelled")]

LETTERS = {"max_output_tokens": 6, "seed": 7, "logit_bias": dict.fromkeys(b"abc", 100)}
# Each with the name of the response that it continues, and its API key.
RESPONSES = {
    "single": (LETTERS | {"input": "Hi", "instructions": "Be brief.", "metadata": {"a": "é"}}, None, None),
    "chain-1": (LETTERS | {"input": "One"}, None, None),
    "chain-2": (LETTERS | {"input": "Two"}, "chain-1", None),
    "chain-3": (LETTERS | {"input": "Three"}, "chain-2", None),
    "tool": (
        {
            "input": QUESTION,
            "seed": 7,
            "tools": [{"type": "function", "name": "weather", "parameters": CITY}],
            "tool_choice": {"type": "function", "name": "weather"},
        },
        None,
        None,
    ),
    "keyed": (LETTERS | {"input": "Mine"}, None, API_KEY),
}


def weights_digest(model):
    """As format 1 has it."""
    file = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
    return hashlib.sha256(file.encode()).hexdigest()[:16]


def as_json(message):
    return MessageToDict(message, preserving_proto_field_name=True)


@contextmanager
def router_stub(address):
    with grpc.insecure_channel(address) as channel:
        yield RouterStub(channel)


@contextmanager
def keyed_router(model, redis_url):
    """Yields a client that has the key."""
    port = free_port()
    flags = ["--redis-url", redis_url, "--grpc-port", port, "--api-key", API_KEY]

    def listening():
        with suppress(kvbaton.KvbatonError), kvbaton.Client(f"127.0.0.1:{port}", api_key=API_KEY) as client:
            return client.status()

    with Process("router", model, *flags):
        wait_until(listening, "the router")
        with kvbaton.Client(f"127.0.0.1:{port}", api_key=API_KEY) as client:
            yield client


@contextmanager
def gateways(mesh, redis_url):
    """Yields the URL of /v1/responses by API key: of a gateway with no key, and of one with API_KEY."""
    flags = ["--port", 0, "--address", mesh.grpc, "--redis-url", redis_url, "--response-ttl", 10**9]
    with Process("gateway", *flags) as plain, Process("gateway", *flags, "--api-key", API_KEY) as keyed:
        yield {
            key: f"http://{gateway.wait_for(READY)[1]}/v1/responses"
            for key, gateway in [(None, plain), (API_KEY, keyed)]
        }


def reply_to(url, body, key):
    status, reply = http(url, body, key)
    assert status == 200, reply
    return json.loads(reply)


def next_prompts(mesh, url, key, response):
    """The prompts of requests that go on from a stored response, by its id and by those of its items."""
    items, then = response["output"], [{"role": "user", "content": "Next"}]
    if call_id := items[-1].get("call_id"):
        then = [{"type": "function_call_output", "call_id": call_id, "output": "Sun"}]
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    bodies = {
        "previous_response_id": {"previous_response_id": response["id"], "input": then},
        "item_reference": {"input": [*QUESTION, *references, *then]},
    }
    ids = {way: reply_to(url, LETTERS | body | {"store": False}, key)["id"] for way, body in bodies.items()}
    return {
        way: mesh.client.detokenize(mesh.client.get_request(id)["prompt_token_ids"])
        for way, id in ids.items()
    }


def resumed(client, request_id):
    """The choices as JSON, with a token's bytes in hex."""
    choices = kvbaton.Completion.of(client.resume(request_id)).choices
    return json.loads(json.dumps(list(map(dataclasses.asdict, choices)), default=bytes.hex))


def record_all(mesh, release):
    with redis.from_url(mesh.redis_url) as store, router_stub(mesh.grpc) as stub:
        found = {"group": registration(store, "group", GroupInfo)}
        found["router"] = registration(store, "router", RouterStatus)
        for name, state in CASES:
            request = REQUESTS[name] | {"request_id": f"{release}-{name}-{state}"}
            found[f"{name}-{state}"] = record(mesh, store, stub, request, state)
        with keyed_router(mesh.model, mesh.redis_url) as client:
            client.generate("Once", max_tokens=4, seed=7, request_id="keyed")
            found["keyed"] = stored(store, "keyed") | {"resume": resumed(client, "keyed")}
    return found


def record_responses(mesh):
    found = {}
    with redis.from_url(mesh.redis_url, decode_responses=True) as store:
        with gateways(mesh, mesh.redis_url) as urls:
            for name, (body, parent, key) in RESPONSES.items():
                previous = {"previous_response_id": parent and found[parent]["response"]["id"]}
                response = reply_to(urls[key], body | previous, key)
                assert reply_to(f"{urls[key]}/{response['id']}", None, key) == response
                prompts = next_prompts(mesh, urls[key], key, response)
                found[name] = {"api_key": key, "response": response, "next_prompts": prompts}

        def keys(kind):
            return sorted(store.scan_iter("kvbaton:*:response:*", _type=kind))

        return {
            "responses": found,
            "hashes": {key: store.hgetall(key) for key in keys("hash")},
            "sorted_sets": {key: dict(store.zrange(key, 0, -1, withscores=True)) for key in keys("zset")},
        }


def record_events(mesh):
    """Kills a group, so that there is a loss among them."""
    os.kill(mesh.group("prefill")["pids"][0], signal.SIGKILL)
    mesh.wait_until_whole(groups=2)
    time.sleep(1)  # they are written four times a second
    with redis.from_url(mesh.redis_url) as store:
        (key,) = store.keys("kvbaton:*:events")
        value = base64.b64encode(store.get(key)).decode()
    return {"key": key.decode(), "base64": value, "status": mesh.client.status()["events"]}


def record(mesh, store, stub, request, state):
    request_id, decode = request["request_id"], mesh.group("decode")["pids"]
    call, counts = stub.Generate(ParseDict(request, GenerateRequest())), [0] * request["sampling"].get("n", 1)
    for event in call:
        counts[event.choice] += len(event.token_ids)
        if state != "finished" and min(counts) >= SAVED:
            break
    with frozen(*decode):
        if state == "cancelled":
            mesh.client.cancel(request_id)
        if state == "disconnected":
            call.cancel()
        found = {"request": request} | stored(store, request_id)
        found["get_request"] = as_json(stub.GetRequest(GetRequestRequest(request_id=request_id)))
        call.cancel()
    assert found["get_request"]["state"] == f"REQUEST_STATE_{state.upper()}", "It ended too soon. Try again."
    assert found["get_request"]["weights"].split()[0] == weights_digest(mesh.model)
    return found if state == "cancelled" else found | {"resume": resumed(mesh.client, request_id)}


def stored(store, request_id):
    time.sleep(1)  # the journal is written four times a second
    (key,) = store.keys(f"kvbaton:*:request:*{request_id}")
    fields = {name.decode(): base64.b64encode(value).decode() for name, value in store.hgetall(key).items()}
    return {"key": key.decode(), "base64": dict(sorted(fields.items()))}


def registration(store, kind, message):
    """Without the recording host's name, ports and process ids."""
    (members,) = store.keys(f"kvbaton:*:{kind}s")
    key = min(store.keys(f"kvbaton:*:{kind}:*"))  # a decode group's comes first
    entry = message.FromString(store.get(key))
    entry.address = entry.metrics_address = "127.0.0.1:0"
    if kind == "router":
        entry.pid = 1
    else:
        entry.pids[:] = [1]
        for rank in entry.ranks:
            rank.node, rank.pid = "host", 1
    value = base64.b64encode(entry.SerializeToString()).decode()
    return {"key": key.decode(), "set": members.decode(), "base64": value, "parsed": as_json(entry)}
