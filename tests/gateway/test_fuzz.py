"""Fuzzes every request field over HTTP and gRPC. Each request must succeed or be refused cleanly."""

import json
import random
from contextlib import suppress

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

from kvbaton.gateway.protocol.messages_api.request import MessagesRequest
from kvbaton.gateway.protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from kvbaton.gateway.protocol.responses_api.request import ResponsesRequest
from kvbaton.protos.v1.router_pb2 import GenerateRequest, ResumeRequest
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from tests.support.mesh import http

pytestmark = pytest.mark.slow
HI = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "null"}}}}}
SCHEMAS = [
    {},
    {"type": "integer"},
    {"$ref": "#"},
    {"$ref": "#/no"},
    {"enum": []},
    {"pattern": "(?=a)"},
    {"type": 5},
]
NUMBERS = [0, 0, 1, 1, 2, 3, -1, 20, 258, 259, 2**31 - 1]
TEXTS = [
    "",
    "a",
    "<eot>",
    "\0é",
    "(",
    "[^\\s\\S]",
    "/",
    "a\\",
    "{}",
    "[]",
    "auto",
    "required",
    "user",
    "tool",
    "f",
]
TEXTS += ['start: "a"+', "start: start", *map(json.dumps, [TOOL, *SCHEMAS])]
OBJECTS = [
    [TOOL],
    TOOL,
    [HI],
    [HI, {"role": "assistant", "tool_calls": [TOOL]}],
    {"type": "json_object"},
    *SCHEMAS,
]
OBJECTS += [{"type": "json_schema", "json_schema": {"schema": schema}} for schema in SCHEMAS]


def test_http(mesh):
    rng, pids, statuses = random.Random(0), [group["pids"] for group in mesh.groups()], []

    def value(depth=0):
        kind = rng.randrange(5 if depth > 1 else 7)
        if kind < 5:
            return rng.choice(
                [NUMBERS, [None, True, True, False, 0.5, 1e300, 2**70], TEXTS, OBJECTS, OBJECTS][kind]
            )
        keys = rng.sample(
            ["regex", "choice", "json", "type", "role", "content", "1", "include_usage"], rng.randrange(3)
        )
        return {key: value(depth + 1) for key in keys} if kind == 5 else [value(depth + 1) for _ in keys]

    routes = [
        ("v1/chat/completions", ChatCompletionRequest, {"messages": [HI], "max_tokens": 4}),
        (
            "v1/chat/completions",
            ChatCompletionRequest,
            {"messages": [HI], "max_tokens": 4, "tools": [TOOL], "logprobs": True},
        ),
        ("v1/completions", CompletionRequest, {"prompt": "Hi", "echo": True}),
        ("v1/responses", ResponsesRequest, {"input": [HI], "max_tokens": 4}),
        ("v1/messages", MessagesRequest, {"messages": [HI], "max_tokens": 4}),
        ("tokenize", TokenizeRequest, {"messages": [HI]}),
        ("detokenize", DetokenizeRequest, {}),
    ]
    for _ in range(2000):
        route, kind, base = rng.choice(routes)
        body = base | {
            name: value() for name in rng.sample(list(kind.model_fields), rng.choice([1, 1, 1, 2]))
        }
        body |= {"max_tokens": 4} if "max_tokens" in body and body["max_tokens"] is None else {}
        status, text = http(f"http://{mesh.http}/{route}", body)
        assert (status in (200, 400, 404), "server_error" in text) == (True, False), body
        statuses.append(status)
    assert statuses.count(200) > 100
    assert [group["pids"] for group in mesh.groups()] == pids


def test_grpc(mesh):
    rng, pids, codes = random.Random(0), [group["pids"] for group in mesh.groups()], []

    def scalar(field):
        if field.type in (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FLOAT):
            return rng.choice([0, 0.5, 1, 1e300, float("nan"), -float("inf")])
        return rng.choice(
            {FieldDescriptor.TYPE_STRING: TEXTS, FieldDescriptor.TYPE_BOOL: [True]}.get(field.type, NUMBERS)
        )

    def mutate(message):
        field = rng.choice(message.DESCRIPTOR.fields)
        value = getattr(message, field.name)
        if field.name == "logit_bias":
            value[rng.choice(NUMBERS)] = rng.choice([100, -100, float("nan")])
        elif field.message_type:
            mutate(value.add() if field.is_repeated else value)
        elif field.is_repeated:
            value.append(scalar(field))
        else:
            setattr(message, field.name, scalar(field))

    with grpc.insecure_channel(mesh.grpc) as channel:
        for index in range(700):
            request = GenerateRequest(
                chat={"messages": [HI]}, sampling={"max_tokens": 4, "logprobs": index % 2}
            )
            for _ in range(rng.randint(1, 3)):
                mutate(rng.choice([request, request.sampling, request.sampling, request.chat]))
            if index % 5:
                call = RouterStub(channel).Generate(request, timeout=30)
            else:
                received = [{"ids": rng.choices(NUMBERS, k=rng.randrange(3))}]
                resume = ResumeRequest(request_id=f"fuzz-{index}", request=request, received=received)
                call = RouterStub(channel).Resume(resume, timeout=30)
            with suppress(grpc.RpcError):
                list(call)
            codes.append(call.code().name)
            assert codes[-1] in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS"), (
                request,
                call.details(),
            )
            assert "x-request-id" in dict(call.initial_metadata())
    assert codes.count("OK") > 100
    assert [group["pids"] for group in mesh.groups()] == pids
