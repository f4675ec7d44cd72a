"""/v1/responses, through the openai package and against its types."""

import json

import openai
import pydantic
import pytest
import redis
from openai.types.responses import Response, ResponseStreamEvent

from kvbaton.client.messages import Event, ToolCall, Usage
from kvbaton.common.errors import stopping
from kvbaton.gateway.protocol.responses_api.items import extended, output_item
from kvbaton.gateway.protocol.responses_api.reply import ResponsesFormatter
from kvbaton.gateway.protocol.responses_api.request import ResponsesRequest
from tests.support.mesh import Process, events_of, http

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
LETTERS = {"seed": 1, "logit_bias": dict.fromkeys(b"abc", 100)}
SHORT = {"model": "tiny", "max_output_tokens": 6, "extra_body": LETTERS}


class Nap(pydantic.BaseModel):
    long: bool


NAP = {
    "type": "function",
    "name": "nap",
    "parameters": Nap.model_json_schema() | {"additionalProperties": False},
}


def prompt_of(mesh, response):
    return mesh.client.detokenize(mesh.client.get_request(response.id)["prompt_token_ids"])


def test_a_response_is_the_chats_answer_streamed_or_whole(mesh):
    body = {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 6} | LETTERS
    whole = Response.model_validate(mesh.post("responses", body)[1])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert whole.output_text == mesh.client.generate(messages, max_tokens=6, **LETTERS).text
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    events = list(map(EVENT.validate_python, events_of(mesh, "responses", body)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = "created in_progress output_item.added content_part.added output_text.delta output_text.done "
    names += "content_part.done output_item.done incomplete"
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == names.split()
    deltas = "".join(event.delta for event in events if event.type.endswith("delta"))
    assert deltas == events[-1].response.output_text == whole.output_text


def test_a_structured_answer(mesh):
    with mesh.openai.responses.stream(model="tiny", input="Hi", text_format=Nap) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Nap)
    unusable = {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}
    assert mesh.post("responses", {"input": "Hi", "text": unusable})[1]["error"]["param"] == "text.format"


def test_a_tool_round_trip_by_items_by_id_and_by_reference(mesh):
    question, named = [{"role": "user", "content": "Hi"}], {"type": "function", "name": "nap"}
    with mesh.openai.responses.stream(model="tiny", input=question, tools=[NAP], tool_choice=named) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    Nap.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Slept"}
    prompts = {
        prompt_of(mesh, mesh.openai.responses.create(tools=[NAP], **SHORT, **history))
        for history in (
            {"input": [*question, call, result]},
            {"input": [result], "previous_response_id": first.id},
            {"input": [*question, {"id": call.id}, result]},
        )
    }
    (prompt,) = prompts
    assert prompt.index("Hi") < prompt.index(call.arguments) < prompt.index("Slept")


def test_a_conversation_outlives_its_earlier_responses_but_not_their_instructions(mesh):
    responses = mesh.openai.responses
    first = responses.create(input="One", instructions="Old", **SHORT)
    second = responses.create(input="Two", previous_response_id=first.id, **SHORT)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    third = responses.create(input="Three", previous_response_id=second.id, **SHORT)
    turns = f"user: One<eot>assistant: {first.output_text}<eot>user: Two<eot>assistant: {second.output_text}"
    assert prompt_of(mesh, third) == f"<s>{turns}<eot>user: Three<eot>assistant:"
    for gone in (first, responses.create(input="One", store=False, **SHORT)):
        with pytest.raises(openai.NotFoundError, match="kept for 3600 s"):
            responses.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError, match="Send the whole conversation"):
            responses.create(input="Two", previous_response_id=gone.id, **SHORT)


def test_a_key_at_its_quota_is_told_so_and_costs_nobody_a_response(mesh, redis_url):
    def create(key, **fields):
        status, reply = http(url, {"input": "Hi", "max_output_tokens": 1} | fields, key)
        assert status == 200
        return json.loads(reply)

    flags = ["--address", mesh.grpc, "--response-redis-url", redis_url, "--response-quota", "200KiB"]
    with Process("gateway", "--port", 0, *flags, "--api-key", "a", "--api-key", "b") as gateway:
        url = "http://" + gateway.wait_for(r"ready at (\S+)")[1] + "/v1/responses"
        most_at_openai = {f"{i:064}": "\0" * 512 for i in range(16)}
        made = [("a", create("a", metadata=most_at_openai))]
        made += [("b", create("b", metadata={"a": str(i) * 60_000})) for i in range(5)]
        made += [("a", create("a"))]
        assert [response["store"] for _, response in made] == [True] * 4 + [False] * 2 + [True]
        for key, response in made:
            status, found = http(f"{url}/{response['id']}", None, key)
            assert json.loads(found) == response if response["store"] else status == 404
        assert "would pass --response-quota" in gateway.output
    with redis.from_url(redis_url) as store:
        assert store.dbsize() == 4


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0"),
        ({"input": [{"type": "web_search_call"}]}, "input.0"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"text": {"format": {"schema": {}}}}, "text.format"),
        ({"metadata": {"a": "x" * 4_000_000}}, "metadata"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"max_output_tokens": 9000}, "max_output_tokens"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(mesh, fields, param):
    status, reply = mesh.post("responses", {"input": "Hi", "stream": True} | fields)
    assert (status, reply["error"]["param"]) == (400, param)


async def test_reasoning_text_and_calls_become_items_and_then_one_message_again():
    def event(text="", finish=None, **fields):
        return Event("id", 0, 0, 0, [1], text, [], finish, finish and Usage(5, 4, 0, 2), **fields)

    formatter = ResponsesFormatter("resp_1", "tiny", ResponsesRequest().settings(), None)
    calls = [ToolCall(0, "", "", "}"), ToolCall(1, "b", "g", "{}")]
    pieces = [
        event(reasoning="H"),
        event("So", reasoning="m"),
        event(tool_calls=[ToolCall(0, "a", "f", "{")]),
    ]
    events = [
        each
        for piece in [*pieces, event("", "tool_calls", tool_calls=calls)]
        for each in formatter.add(piece)
    ]
    whole, last = await formatter.finish()
    done = [
        e.item for e in map(EVENT.validate_python, events + last) if e.type == "response.output_item.done"
    ]
    assert done == Response.model_validate(whole).output
    (message,) = extended([], map(output_item, json.loads(json.dumps(whole["output"]))))
    assert (message["reasoning_content"], message["content"]) == ("Hm", "So")
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == ["{}", "{}"]
    assert [EVENT.validate_python(e).type for e in formatter.failed(stopping())] == [
        "response.failed",
        "error",
    ]
