import json
import socket

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.mesh import chunks_of, fresh_prompt, frozen, http, metric, wait_until
from tests.support.tiny import BOS, END_OF_TURN, EOS

HI = [{"role": "user", "content": "Hi"}]


def test_models_health_status_and_metrics(mesh):
    assert (
        [model.id for model in mesh.openai.models.list()]
        == [mesh.openai.models.retrieve("tiny").id]
        == ["tiny"]
    )
    assert http(f"http://{mesh.http}/health")[0] == 200
    status = json.loads(http(f"http://{mesh.http}/status")[1])
    assert [(g["role"], g["state"], g["device"], g["tp"], g["pp"]) for g in status["groups"]] == [
        ("prefill", "ready", "cpu", 1, 1),
        ("decode", "ready", "cpu", 1, 1),
    ]
    assert status["groups"][1].keys() >= {
        "id",
        "running",
        "kv_blocks_total",
        "kv_blocks_in_use",
        "kv_bytes_received",
    }
    pids = {status["routers"][0]["pid"], *(pid for group in status["groups"] for pid in group["pids"])}
    assert len(pids & set(mesh.descendants())) == 3
    assert metric(mesh.http, "kvbaton_http_requests_total", route="/health", status="200") >= 1


def test_responses_match_the_openai_packages_types(mesh):
    body = {"model": "tiny", "max_tokens": 6, "seed": 3, "n": 2, "ignore_eos": True}
    whole = ChatCompletion.model_validate(mesh.post("chat/completions", body | {"messages": HI})[1])
    chunks = [
        ChatCompletionChunk.model_validate(c)
        for c in chunks_of(mesh, "chat/completions", body | {"messages": HI})
    ]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(c.delta.content for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
    assert (
        Completion.model_validate(mesh.post("completions", body | {"prompt": "Hi"})[1]).usage.total_tokens
        == 3 + 12
    )


def test_a_completion_returns_token_ids_when_asked_to(mesh):
    prompts, options = ["Hi there", fresh_prompt(5)], {"max_tokens": 5, "n": 2, "seed": 1, "ignore_eos": True}
    ids = [mesh.client.tokenize(prompts[0]), prompts[1]]
    expected = [(each, c.token_ids) for each in ids for c in mesh.client.generate(each, **options).choices]
    body = {"prompt": prompts, "return_token_ids": True, **options}
    choices = mesh.post("completions", body)[1]["choices"]
    assert [(choice["prompt_token_ids"], choice["token_ids"]) for choice in choices] == expected
    streamed = [([], []) for _ in expected]
    for (choice,) in (chunk["choices"] for chunk in chunks_of(mesh, "completions", body)):
        streamed[choice["index"]][0].extend(choice.get("prompt_token_ids", []))
        streamed[choice["index"]][1].extend(choice["token_ids"])
    assert streamed == expected
    assert "token_ids" not in mesh.post("completions", {"prompt": "Hi"})[1]["choices"][0]
    status, refusal = mesh.post("completions", body | {"prompt": [[1] * 8000] * 20, "n": 100})
    assert (status, refusal["error"]["param"]) == (400, "return_token_ids")


def test_a_usage_chunk_comes_only_when_asked_for(mesh):
    body = {"prompt": [fresh_prompt(40), fresh_prompt(5)], "max_tokens": 3, "ignore_eos": True}
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks_of(mesh, "completions", body))
    last = chunks_of(mesh, "completions", body | {"stream_options": {"include_usage": True}})[-1]
    usage = {
        "prompt_tokens": 45,
        "completion_tokens": 6,
        "total_tokens": 51,
        "prompt_tokens_details": {"cached_tokens": 32},
    }
    assert (last["choices"], last["usage"]) == ([], usage)


def test_a_response_has_timings(mesh):
    body = {"prompt": fresh_prompt(300), "max_tokens": 9, "ignore_eos": True}
    timings = mesh.post("completions", body)[1]["timings"]
    assert list(timings) == ["queue_ms", "prefill_ms", "transfer_ms", "decode_ms", "failover_ms"]
    assert timings.pop("failover_ms") == 0
    assert min(timings.values()) > 0
    assert mesh.post("completions", body | {"max_tokens": 1})[1]["timings"]["transfer_ms"] == 0


def test_split_characters_stream_whole_and_stop_strings_do_not_leak(mesh):
    # The model writes only the two bytes of é, so some of its text is whole characters.
    options = {"logit_bias": {0xC3: 100, 0xA9: 100}, "temperature": 5, "seed": 1, "max_tokens": 60}
    (choice,) = mesh.client.generate("a", **options).choices
    text = bytes(choice.token_ids).decode(errors="replace")
    stop = text[text.index("é", 10) :][:3]

    def streamed(**more):
        return "".join(
            c["choices"][0]["text"] for c in chunks_of(mesh, "completions", {"prompt": "a"} | options | more)
        )

    assert streamed() == text
    assert streamed(stop=[stop, "never"]) == text[: text.index(stop)]
    assert streamed(stop=text[-1] + "never") == text


def test_null_means_omitted_and_newer_field_names_work(mesh):
    plain = [{"role": "system", "content": "a\nb"}, *HI]
    parts = [{"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"], "name": None}, *HI]
    nulls = dict.fromkeys(
        ["stop", "n", "stream", "stream_options", "top_p", "tools", "logprobs", "max_tokens", "audio"]
    )
    body = {"seed": 5, "ignore_eos": True}
    _, expected = mesh.post("chat/completions", body | {"messages": plain, "max_tokens": 7})
    _, reply = mesh.post("chat/completions", body | nulls | {"messages": parts, "max_completion_tokens": 7})
    assert (reply["choices"], reply["usage"]["total_tokens"]) == (
        expected["choices"],
        expected["usage"]["total_tokens"],
    )


def test_no_op_values_are_accepted(mesh):
    neutral = {
        "logprobs": False,
        "tools": [],
        "response_format": {"type": "text"},
        "user": "u",
        "store": False,
    }
    assert mesh.post("chat/completions", {"messages": HI, "max_tokens": 1} | neutral)[0] == 200
    assert mesh.post("completions", {"prompt": "a", "echo": False, "best_of": 1, "top_k": -1})[0] == 200


def test_a_chat_without_a_limit_may_fill_the_context(mesh):
    _, reply = mesh.post(
        "chat/completions", {"messages": [{"role": "user", "content": "a" * 7900}], "ignore_eos": True}
    )
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (8192, "length")


def test_seeded_choices_differ_and_the_stream_continues_until_all_finish(mesh):
    body = {"prompt": "a", "n": 6, "seed": 2, "max_tokens": 40, "stop": list("abcdefghijklmnop")}
    _, whole = mesh.post("completions", body)
    assert len({choice["text"] for choice in whole["choices"]}) > 3
    texts, ended = [""] * 6, []
    for (choice,) in (chunk["choices"] for chunk in chunks_of(mesh, "completions", body)):
        texts[choice["index"]] += choice["text"]
        ended += [choice["index"]] * bool(choice["finish_reason"])
    assert (texts, sorted(ended)) == ([choice["text"] for choice in whole["choices"]], list(range(6)))


@pytest.mark.parametrize("eos", [EOS, END_OF_TURN])
def test_every_eos_id_ends_an_answer_but_not_before_min_tokens(mesh, eos):
    def generate(**more):
        _, reply = mesh.post("completions", {"prompt": "a", "logit_bias": {eos: 100}, "max_tokens": 9} | more)
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    assert [generate(), generate(min_tokens=4), generate(ignore_eos=True)] == [
        (1, "stop"),
        (5, "stop"),
        (9, "length"),
    ]


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.2},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.6},
        {"seed": 2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {"97": 10}},
        {"stop_token_ids": list(range(128))},
    ],
)
def test_each_parameter_has_an_effect(mesh, option):
    body = {"prompt": "Hello", "seed": 1, "max_tokens": 50, "ignore_eos": True}
    assert (
        mesh.post("completions", body | option)[1]["choices"] != mesh.post("completions", body)[1]["choices"]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": [259]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**40]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": ["fine", "a" * 9000]}, "prompt"),
        ({"prompt": "a" * 5_000_000}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 1e30}}, "logit_bias"),
        ({"logit_bias": {str(2**70): 1}}, "logit_bias"),
        ({"stop_token_ids": [259]}, "stop_token_ids"),
        ({"stop_token_ids": list(range(259)), "min_tokens": 1}, "stop_token_ids"),
        ({"stop": ["a" * 1025]}, "stop"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"seed": 2**80}, "seed"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_k": 2**40}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"n": 0}, "n"),
        ({"n": 10**6}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 8192}, "max_tokens"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"echo": True, "prompt": "a" * 8000, "n": 128}, "echo"),
        ({"logprobs": 21}, "logprobs"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a", "min_tokens": 2}, "min_tokens"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"best_of": 2}, "best_of"),
        ({"guided_json": {"type": 5}}, "guided_json"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_or_unsupported_value_is_refused_by_name(mesh, fields, param, stream):
    status, reply = mesh.post("completions", {"prompt": "a", "stream": stream} | fields)
    assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param)
    assert mesh.post("completions", {"prompt": "a", "max_tokens": 2})[0] == 200


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"response_format": {"type": "json_schema", "json_schema": 5}}, "response_format"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_chat_is_refused(mesh, fields, named):
    status, reply = mesh.post("chat/completions", {"messages": HI} | fields)
    assert status == 400
    assert named in reply["error"]["message"]


@pytest.mark.parametrize(
    "option", [{"temperature": 1e-300}, {"seed": 2**63 - 1}, {"seed": -(2**63)}, {"top_p": 1e-300}]
)
def test_extreme_values_that_make_sense_are_served(mesh, option):
    assert (
        mesh.post("completions", {"prompt": "a", "ignore_eos": True} | option)[1]["usage"][
            "completion_tokens"
        ]
        == 16
    )


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=repr,
)
def test_a_broken_body_is_refused(mesh, body):
    status, reply = mesh.post("completions", body)
    assert status == 400
    assert "JSON" in reply["error"]["message"]


def test_other_errors_have_the_same_shape(mesh):
    with pytest.raises(openai.NotFoundError) as caught:
        mesh.openai.chat.completions.create(model="gpt-4", messages=HI, stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    for route, body, status in [
        ("embeddings", {}, 404),
        ("completions", None, 405),
        ("completions", bytes(2**25 + 1), 413),
    ]:
        got, reply = mesh.post(route, body)
        assert (got, set(reply["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["upload", "queue", "prefill", "transfer", "decode"])
def test_closing_the_socket_ends_the_request_in_any_phase(mesh, phase, stream):
    prefill, decode = mesh.group("prefill")["pids"], mesh.group("decode")["pids"]
    router = mesh.client.status()["routers"][0]["metrics_address"]
    host, port = mesh.http.split(":")

    def send(prompt_tokens, cut=None):
        fields = {
            "prompt": fresh_prompt(prompt_tokens),
            "max_tokens": 8192 - prompt_tokens,
            "ignore_eos": True,
        }
        body = json.dumps(fields | {"stream": stream})
        connection = socket.create_connection((host, int(port)))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body[:cut]).encode())
        return connection

    def disconnect(connection):
        before = metric(router, "kvbaton_requests_total", outcome="disconnected")
        connection.close()
        wait_until(
            lambda: metric(router, "kvbaton_requests_total", outcome="disconnected") > before, "the router", 5
        )

    if phase == "upload":
        before = metric(mesh.http, "kvbaton_http_requests_total", status="499")
        send(100, cut=20).close()
        wait_until(
            lambda: metric(mesh.http, "kvbaton_http_requests_total", status="499") > before, "the gateway", 5
        )
    elif phase == "decode":
        connection = send(20)
        wait_until(lambda: mesh.group("decode")["kv_blocks_in_use"] > 3, "some tokens")
        disconnect(connection)
    else:
        with frozen(*prefill) as thaw:
            connection = send(5000)
            wait_until(lambda: mesh.group("decode")["running"], "the reservation")
            if phase == "queue":
                second = send(5000)
                wait_until(lambda: mesh.group("decode")["waiting"], "the queue")
                disconnect(second)
            with frozen(*(decode if phase == "transfer" else [])):
                if phase == "transfer":
                    thaw()
                    wait_until(
                        lambda: (g := mesh.group("prefill"))["kv_blocks_in_use"] and not g["running"],
                        "the lease",
                    )
                disconnect(connection)


def test_tokenize_and_detokenize(mesh):
    def post(route, **body):
        return json.loads(http(f"http://{mesh.http}/{route}", body)[1])

    assert post("tokenize", prompt="é") == {"count": 3, "max_model_len": 8192, "tokens": [BOS, 0xC3, 0xA9]}
    assert post("tokenize", prompt="a", add_special_tokens=False)["tokens"] == [97]
    assert post("detokenize", tokens=post("tokenize", messages=HI)["tokens"]) == {
        "prompt": "<s>user: Hi<eot>assistant:"
    }
    assert post("tokenize")["error"]["param"] == "prompt"


def test_every_response_has_a_request_id(mesh):
    reply = mesh.openai.completions.create(model="tiny", prompt="a", max_tokens=1)
    assert mesh.client.get_request(reply._request_id)["request_id"] == reply.id
    assert mesh.openai.models.retrieve("tiny")._request_id
    with pytest.raises(openai.BadRequestError) as caught:
        mesh.openai.completions.create(model="tiny", prompt=[])
    assert caught.value.request_id


def test_usage_can_come_with_every_chunk(mesh):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = chunks_of(mesh, "completions", {"prompt": "a", "ignore_eos": True, "stream_options": options})
    counts = [chunk["usage"]["total_tokens"] for chunk in chunks]
    assert (counts == sorted(counts), counts[-2:]) == (True, [18, 18])
