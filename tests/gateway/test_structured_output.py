"""The test model has random weights, so any structure in its output comes from the grammar."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk

from tests.support.mesh import chunks_of
from tests.support.tiny import BOS

HI = [{"role": "user", "content": "Hi"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dög"]
    name: str = pydantic.Field(max_length=5)
    tame: bool


class Nap(pydantic.BaseModel):
    long: bool


TOOLS = [openai.pydantic_function_tool(Pet), openai.pydantic_function_tool(Nap)]


def test_a_schema_holds_for_every_choice_however_much_the_model_likes_spaces(mesh):
    options = {"model": "tiny", "messages": HI, "n": 3, "seed": 1, "logit_bias": {32: 100, 10: 100}}
    parsed = mesh.openai.chat.completions.parse(response_format=Pet, max_tokens=99, **options)
    with mesh.openai.chat.completions.stream(response_format=Pet, **options) as stream:
        streamed = stream.get_final_completion()
    assert [c.message.parsed for c in parsed.choices] == [c.message.parsed for c in streamed.choices]
    assert all(isinstance(c.message.parsed, Pet) and c.finish_reason == "stop" for c in parsed.choices)


def test_json_object(mesh):
    body = {"messages": HI, "response_format": {"type": "json_object"}, "seed": 1, "n": 4}
    reply = mesh.post("chat/completions", body | {"logit_bias": {ord('"'): 4, ord("}"): 5, ord("]"): 5}})[1]
    assert all(isinstance(json.loads(choice["message"]["content"]), dict) for choice in reply["choices"])


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[0-9]{3}/é\.\n"}}, r"\d{3}/é\.\n"),
        ({"guided_regex": "x{40}"}, "x{40}"),
        ({"structured_outputs": {"choice": ['a|"b', "c\n", "<eot>"]}}, 'a\\|"b|c\n|<eot>'),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": '{"enum": [1, "x"]}'}, '1|"x"'),
    ],
)
def test_vllms_structured_output_fields(mesh, fields, pattern):
    reply = mesh.post("completions", {"prompt": "a", "n": 8, "seed": 1, "max_tokens": 50} | fields)[1]
    assert all(re.fullmatch(pattern, c["text"]) and c["finish_reason"] == "stop" for c in reply["choices"])


def test_a_one_token_request_is_constrained_too(mesh):
    assert mesh.client.generate("a" * 100, regex="q+", max_tokens=1).text == "q"


def test_a_named_call_round_trips_through_the_openai_helpers(mesh):
    options = {"model": "tiny", "tools": TOOLS, "seed": 2}
    named = {"type": "function", "function": {"name": "Pet"}}
    (choice,) = mesh.openai.chat.completions.parse(messages=HI, tool_choice=named, **options).choices
    (call,) = choice.message.tool_calls
    assert (type(call.function.parsed_arguments), choice.message.content) == (Pet, None)
    assert choice.finish_reason == "tool_calls"
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    (after,) = mesh.openai.chat.completions.create(
        messages=history, tool_choice="none", max_tokens=3, **options
    ).choices
    assert after.message.tool_calls is None


@pytest.mark.parametrize("parallel", [False, True])
def test_required_calls_stream_as_indexed_deltas_of_text(mesh, parallel):
    body = {"model": "tiny", "messages": HI, "tools": TOOLS, "tool_choice": "required", "seed": 3, "n": 4}
    body |= {"parallel_tool_calls": parallel, "logit_bias": {10: 1}}
    with mesh.openai.chat.completions.stream(**body) as stream:
        choices = stream.get_final_completion().choices
    calls = [choice.message.tool_calls for choice in choices]
    assert all(isinstance(call.function.parsed_arguments, Pet | Nap) for own in calls for call in own)
    assert (max(map(len, calls)) > 1) == parallel
    chunks = map(ChatCompletionChunk.model_validate, chunks_of(mesh, "chat/completions", body))
    deltas = [d for chunk in chunks for d in chunk.choices[0].delta.tool_calls or ()]
    assert len({d.id for d in deltas if d.id}) == sum(map(len, calls))


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_requests_own_stop_token_ends_a_constrained_answer(mesh, ignore_eos):
    options = {"stop_token_ids": [BOS], "logit_bias": {BOS: 100}, "ignore_eos": ignore_eos, "max_tokens": 9}
    (choice,) = mesh.client.generate(HI, regex="abc+", **options).choices
    assert (choice.token_ids, choice.finish_reason) == ([*b"abc", BOS], "stop")
