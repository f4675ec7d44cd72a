"""`python -m tests.benchmarks.features MODEL [FEATURE...]` times each feature through each interface.

A small request has a chat of about 40 tokens and gets 16. A large one has about 4,000, which are cached, and
gets 128, with the feature near its limit. Beside the time, it gives the CPU time of the groups, of the other
services (the front) and of the client. Other flags go to `serve`.
"""

import argparse
import json
import time
from contextlib import suppress
from functools import partial

import grpc
import psutil

from kvbaton.bench.texts.everyday import CONVERSATION, QUESTIONS
from kvbaton.client.requests import generate_request
from kvbaton.protos.v1.router_pb2_grpc import RouterStub
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh, http


def fields(count):
    names = [f"field_number_{i}" for i in range(count)]
    text = {"type": "string", "minLength": 30, "maxLength": 60}
    return {"type": "object", "properties": dict.fromkeys(names, text), "required": names}


def tools(count):
    functions = ({"name": f"tool_{i}", "parameters": fields(3)} for i in range(count))
    return [{"type": "function", "function": function} for function in functions]


# Each gives the options of a small request, or of a large one.
FEATURES = {
    "plain": lambda large: {},
    "greedy": lambda large: {"temperature": 0},
    "top_p": lambda large: {"top_p": 0.99 if large else 0.9, "temperature": 1.5 if large else 0.7},
    "n": lambda large: {"n": 16 if large else 2},
    "logprobs": lambda large: {"logprobs": True, "top_logprobs": 20 if large else 1},
    "penalties": lambda large: {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "logit_bias": lambda large: {"logit_bias": dict.fromkeys(range(100, 400 if large else 101), -1)},
    "stop": lambda large: {"stop": [f"never said {i}" for i in range(16 if large else 1)]},
    "schema": lambda large: {"json_schema": fields(100 if large else 2)},
    "regex": lambda large: {"regex": r"(\w{1,12}[ ,.]){200}" if large else "[a-z ]{200}"},
    "tools": lambda large: {"tools": tools(20 if large else 1), "tool_choice": "required"},
}


def chat(large):
    history = [*CONVERSATION, *QUESTIONS] * 5 + [QUESTIONS[0]] if large else QUESTIONS[:1]
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(history)]


def over_http(mesh, messages, options, stream):
    body = {"messages": messages, "stream": stream} | options
    if constraint := {name: body.pop(name) for name in ("json_schema", "regex") if name in body}:
        body["structured_outputs"] = {name.removesuffix("_schema"): v for name, v in constraint.items()}
    status, text = http(f"http://{mesh.http}/v1/chat/completions", body)
    assert status == 200, text
    for each in text.split("data: ")[1:-1] if stream else [text]:
        json.loads(each)


def cpu_seconds(pids):
    total = 0
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            total += sum(psutil.Process(pid).cpu_times()[:2])
    return total


def measure(mesh, name, call, repeats):
    groups = {pid for group in mesh.groups() for pid in group["pids"]}
    front = set(mesh.descendants()) - groups

    def clocks():
        return time.perf_counter(), cpu_seconds(groups), cpu_seconds(front), time.process_time()

    before = clocks()
    for _ in range(repeats):
        call()
    used = (1000 * (after - earlier) / repeats for after, earlier in zip(clocks(), before, strict=True))
    report(name, **dict(zip(("ms", "groups_ms", "front_ms", "client_ms"), used, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    options, flags = parser.parse_known_args()
    flags += ["--draft-tokens", 0, "--tool-call-parser", "hermes"]
    with Mesh(options.model, *flags) as mesh, grpc.insecure_channel(mesh.grpc) as channel:
        stub = RouterStub(channel)
        interfaces = {
            "HTTP": partial(over_http, mesh, stream=False),
            "HTTP stream": partial(over_http, mesh, stream=True),
            "gRPC": lambda messages, given: list(stub.Generate(generate_request(messages, given))),
            "Python": lambda messages, given: mesh.client.generate(messages, **given),
        }
        for large in (False, True):
            for feature in options.features:
                given = {"max_tokens": 128 if large else 16, "ignore_eos": True, "seed": 1}
                given |= FEATURES[feature](large)
                mesh.client.generate(chat(large), **given | {"max_tokens": 2})
                for interface, call in interfaces.items():
                    name = f"{'large' if large else 'small'} {feature}, {interface}"
                    measure(mesh, name, partial(call, chat(large), given), repeats=1 if large else 5)


if __name__ == "__main__":
    main()
