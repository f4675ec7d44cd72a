"""Harmony on all three APIs. The tiny model opens no reasoning, so the template does if it is asked to."""

import json

import anthropic
import pytest

from tests.support.mesh import Mesh
from tests.support.talk import HARMONY

pytestmark = pytest.mark.slow
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"x": {"const": "é"}},
    "required": ["x"],
    "additionalProperties": False,
}
LETTERS = {"temperature": 0, "logit_bias": dict.fromkeys(b"abcdefgh", 100)}


@pytest.fixture(scope="module")
def mesh(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("harmony") / "template.jinja"
    template.write_text(HARMONY + "{{ '<|channel|>analysis<|message|>' if enable_thinking }}")
    with Mesh(tiny(), "--chat-template", template, "--prefill", 0, "--kv-blocks", 512) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def messages(mesh):
    with anthropic.Anthropic(base_url=f"http://{mesh.http}", api_key="none", max_retries=0) as client:
        yield client.messages


def test_a_chats_call_is_sent_back(mesh):
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    request = {
        "model": "tiny",
        "messages": HI,
        "tools": [tool],
        "tool_choice": tool | {"function": {"name": "f"}},
    }
    whole = mesh.openai.chat.completions.create(**request).choices[0].message
    chunks = mesh.openai.chat.completions.create(**request, stream=True)
    streamed = "".join(
        call.function.arguments for c in chunks for call in c.choices[0].delta.tool_calls or ()
    )
    assert json.loads(whole.tool_calls[0].function.arguments) == json.loads(streamed) == {"x": "é"}
    history = [*HI, whole, {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "1"}]
    assert (
        mesh.openai.chat.completions.create(**request | {"messages": history}).choices[0].message.tool_calls
    )


def test_a_responses_call_is_sent_back(mesh):
    request = {"model": "tiny", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
    request |= {"tool_choice": {"type": "function", "name": "f"}}
    with mesh.openai.responses.stream(**request, input=HI) as stream:
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "1"}
    second = mesh.openai.responses.create(**request, input=[result], previous_response_id=first.id)
    assert [json.loads(item.arguments) for item in (*first.output, *second.output)] == [{"x": "é"}] * 2


def test_a_messages_call_is_sent_back_with_reasoning_and_text(messages):
    request = {"model": "tiny", "max_tokens": 200, "tools": [{"name": "f", "input_schema": SCHEMA}]}
    request |= {"tool_choice": {"type": "tool", "name": "f"}}
    with messages.stream(**request, messages=HI) as stream:
        (call,) = stream.get_final_message().content
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": ""}, {"type": "text", "text": "So"}, call]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "1"}
    history = [*HI, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    assert call.input == messages.create(**request, messages=history).content[0].input == {"x": "é"}


def test_a_budget_ends_the_analysis_channel(messages):
    thinking = {"type": "enabled", "budget_tokens": 32}
    reply = messages.create(model="tiny", messages=HI, max_tokens=50, thinking=thinking, extra_body=LETTERS)
    assert (len(reply.content[0].thinking), len(reply.content[1].text)) == (32, 50 - 32 - len("<|end|>"))
