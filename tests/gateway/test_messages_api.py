"""/v1/messages, through the anthropic package and against its types."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from kvbaton.gateway.protocol.messages_api.request import MessagesRequest
from tests.support.mesh import events_of

HI = [{"role": "user", "content": "Hi"}]
LETTERS = {"seed": 1, "logit_bias": dict.fromkeys(b"abc", 100)}
SHORT = {"model": "tiny", "max_tokens": 20, "extra_body": LETTERS}


class Nap(pydantic.BaseModel):
    long: bool


NAP = {"name": "nap", "input_schema": Nap.model_json_schema() | {"additionalProperties": False}}
CALL = {"model": "tiny", "messages": HI, "tools": [NAP], "tool_choice": {"type": "tool", "name": "nap"}}


@pytest.fixture
def messages(mesh):
    with anthropic.Anthropic(base_url=f"http://{mesh.http}", api_key="none", max_retries=0) as client:
        yield client.messages


def prompt_of(mesh, message):
    return mesh.client.detokenize(mesh.client.get_request(message.id)["prompt_token_ids"])


def test_a_message_is_the_chats_answer_streamed_or_whole(mesh, messages):
    system = [{"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}]
    body = {"messages": HI, "system": system, "max_tokens": 20} | LETTERS
    whole = Message.model_validate(mesh.post("messages", body)[1])
    chat = [{"role": "system", "content": system[0]["text"]}, *HI]
    assert whole.content[0].text == mesh.client.generate(chat, max_tokens=20, **LETTERS).text
    events = map(
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python, events_of(mesh, "messages", body)
    )
    names = (
        "message_start content_block_start content_block_delta content_block_stop message_delta message_stop"
    )
    assert list(dict.fromkeys(event.type for event in events)) == names.split()

    with messages.stream(messages=HI, system=system, **SHORT) as stream:
        streamed = stream.get_final_message()
    assert (streamed.content[0].text, streamed.stop_reason) == (whole.content[0].text, "max_tokens")
    usage, count = (
        streamed.usage,
        messages.count_tokens(model="tiny", messages=HI, system=system).input_tokens,
    )
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens > 0) == (
        count,
        True,
    )


def test_a_stop_sequence_is_named_and_a_last_assistant_message_is_continued(mesh, messages):
    billing = [{"type": "text", "text": "x-anthropic-billing-header: cch=1"}]
    options = SHORT | {"max_tokens": 20_000, "system": billing}  # more than the context holds
    message = messages.create(
        messages=[*HI, {"role": "assistant", "content": "It"}], stop_sequences=["z", "b", ""], **options
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "b")
    assert prompt_of(mesh, message) == "<s>user: Hi<eot>assistant: It"


def test_a_structured_answer(messages):
    message = messages.parse(model="tiny", messages=HI, max_tokens=50, output_format=Nap)
    assert (type(message.parsed_output), message.stop_reason) == (Nap, "end_turn")


def test_a_tool_round_trip(mesh, messages):
    with messages.stream(max_tokens=99, **CALL) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, list(call.input)) == ("tool_use", ["long"])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Slept"}]}
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    prompt = prompt_of(mesh, messages.create(messages=history, tools=[NAP], **SHORT))
    assert prompt.index("Hi") < prompt.rindex('{"long": ') < prompt.index("Slept")
    cut = messages.create(max_tokens=45, **CALL)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_the_packages_tool_runner_works_without_threads(mesh):
    naps = []

    @anthropic.beta_tool
    def nap(long: bool) -> str:
        """Sleeps."""
        naps.append(long)
        return "Slept"

    with anthropic.Anthropic(base_url=f"http://{mesh.http}", api_key="none") as client:
        client.beta.messages.tool_runner(
            **CALL | {"tools": [nap]}, max_tokens=99, max_iterations=2
        ).until_done()
    assert len(naps) == 2


def test_thinking_is_a_template_variable_and_comes_back_as_reasoning():
    thought = [{"type": "thinking", "thinking": "Hm", "signature": ""}, {"type": "text", "text": "So"}]
    turns = [*HI, {"role": "assistant", "content": thought}, *HI, *HI]
    request = MessagesRequest.model_validate(
        {"messages": turns, "max_tokens": 1, "thinking": {"type": "disabled"}}
    )
    assert [(m["reasoning_content"], m["content"]) for m in request.chat()] == [
        ("", "Hi"),
        ("Hm", "So"),
        ("", "Hi\nHi"),
    ]
    assert request.options()["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ({"keep": "all"}, "abcd"),
        ({"keep": {"type": "all"}}, "abcd"),
        ({"keep": {"type": "thinking_turns", "value": 2}}, "bcd"),
        ({}, "cd"),
    ],
)
def test_the_thinking_of_earlier_turns_can_be_cleared(edit, kept):
    def thought(text):
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": text}]}

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]}
    turns = [*HI, thought("a"), *HI, thought("b"), *HI, thought("c"), result, thought("d"), *HI]
    edits = {"edits": [{"type": "clear_thinking_20251015"} | edit]}
    request = MessagesRequest.model_validate(
        {"messages": turns, "max_tokens": 1, "context_management": edits}
    )
    assert "".join(message.get("reasoning_content", "") for message in request.chat()) == kept


def test_a_system_message_can_last_for_one_turn():
    old, new = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in "ab")
    turns = [*HI, old, {"role": "assistant", "content": "So"}, *HI, new]
    request = MessagesRequest.model_validate({"messages": turns, "max_tokens": 1})
    assert [message["content"] for message in request.chat()] == ["Hi", "So", "Hi", "b"]


def test_a_budget_changes_nothing_for_a_model_that_does_not_think(messages):
    limited = messages.create(messages=HI, thinking={"type": "enabled", "budget_tokens": 8}, **SHORT)
    assert limited.content == messages.create(messages=HI, **SHORT).content


@pytest.mark.parametrize(
    ("fields", "kind", "named"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "invalid_request_error",
            "'image'",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "bash_20250124"),
        ({"max_tokens": 0}, "invalid_request_error", "max_tokens"),
    ],
)
def test_errors_have_anthropics_shape(messages, fields, kind, named):
    with pytest.raises(anthropic.APIStatusError) as caught:
        messages.create(**SHORT | {"messages": HI} | fields, stream=True)
    body = anthropic.types.ErrorResponse.model_validate(caught.value.body)
    assert (body.error.type, named in body.error.message, body.request_id) == (
        kind,
        True,
        caught.value.request_id,
    )
