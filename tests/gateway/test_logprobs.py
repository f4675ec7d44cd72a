import math

import pytest
import torch
from openai.types.chat import ChatCompletion

from kvbaton import Token
from kvbaton.gateway.protocol import logprobs
from tests.support.mesh import EXACT, chunks_of, fresh_prompt
from tests.support.tiny import BOS, END_OF_TURN, assert_scores, oracle_logprobs

HI = [{"role": "user", "content": "Hi"}]


def test_a_chats_logprobs_have_alternatives_and_the_bytes_of_split_characters(mesh):
    options = {"logit_bias": {0xC3: 100, 0xA9: 100}, "temperature": 5, "seed": 1, "max_tokens": 12, "n": 2}
    options |= {"model": "tiny", "messages": HI, "logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate(mesh.post("chat/completions", options)[1])
    with mesh.openai.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for choice, other in zip(whole.choices, streamed.choices, strict=True):
        entries = choice.logprobs.content
        assert [e.model_dump() for e in entries] == [e.model_dump() for e in other.logprobs.content]
        ids = [byte for entry in entries for byte in entry.bytes]
        assert bytes(ids).decode(errors="replace") == choice.message.content
        assert {entry.token for entry in entries} == {r"bytes:\xc3", r"bytes:\xa9"}
        expected = oracle_logprobs(mesh.model, mesh.client.tokenize(HI), ids).topk(3).values
        tops = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(tops, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_scores_a_prompt_of_several_steps_also_when_it_is_cached(mesh, max_tokens):
    prompt = fresh_prompt(300)
    for _ in range(2):
        done = mesh.client.generate(prompt, echo=True, top_logprobs=4, n=2, max_tokens=max_tokens, **EXACT)
        for choice in done.choices:
            assert_scores(mesh.model, prompt + choice.token_ids, choice.echo.tokens + choice.tokens, 4)
        assert (done.usage.completion_tokens, choice.finish_reason) == (2 * max_tokens, "length")


def test_echo_has_openais_shape_streamed_or_not(mesh):
    body = {"prompt": ["aé", "b"], "echo": True, "logprobs": 1, "max_tokens": 2, "logit_bias": {"120": 100}}
    first, second = mesh.post("completions", body)[1]["choices"]
    scores = first["logprobs"]
    assert (first["text"], second["text"], scores["text_offset"]) == ("aéxx", "bxx", [0, 0, 1, 2, 2, 3])
    assert scores["tokens"] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", "x", "x"]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["top_logprobs"][1]["a"] == scores["token_logprobs"][1]
    parts = [
        c["logprobs"]
        for chunk in chunks_of(mesh, "completions", body)
        for c in chunk["choices"]
        if not c["index"]
    ]
    assert {name: [value for part in parts for value in part[name]] for name in scores} == scores
    (bare,) = mesh.post("completions", {"prompt": "Hi", "echo": True, "max_tokens": 0})[1]["choices"]
    assert (bare["text"], bare["logprobs"]) == ("Hi", None)


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_a_non_finite_logprob_becomes_the_minimum(value):
    token = Token(1, b"a", value, (Token(2, b"b", value),))
    assert logprobs.for_chat([token], [0])["content"][0]["top_logprobs"][0]["logprob"] == -9999
    assert logprobs.for_completion([token], [0])["top_logprobs"] == [{"a": -9999, "b": -9999}]


@pytest.mark.parametrize(
    ("prompt", "echo", "offsets"),
    [
        ("a<eot>b", "a<eot>b", [0, 0, 1, 6, 7]),
        ("<s>a<eot>", "<s>a<eot>", [0, 3, 4, 9]),
        ([BOS, ord("a"), END_OF_TURN], "<s>a<eot>", [0, 3, 4, 9]),
    ],
)
def test_echo_is_the_prompt_as_it_was_written(mesh, prompt, echo, offsets):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1, "logit_bias": {"120": 100}}
    (choice,) = mesh.post("completions", body)[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (f"{echo}x", offsets)


@pytest.mark.parametrize(("skip", "text", "offsets"), [(True, "", [0, 0]), (False, "<s><s>", [0, 3])])
def test_a_special_token_of_the_output_has_a_length_if_it_is_in_the_text(mesh, skip, text, offsets):
    body = {"prompt": "a", "logprobs": 0, "max_tokens": 2, "logit_bias": {BOS: 100}}
    (choice,) = mesh.post("completions", body | {"skip_special_tokens": skip})[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)
