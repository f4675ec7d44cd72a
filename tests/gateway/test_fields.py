"""The rule for fields, and the parameters that vLLM's clients send."""

import json

import anthropic.types.beta.message_create_params as anthropic_params
import pytest
from openai.types import chat, completion_create_params, responses

from kvbaton import KvbatonError
from kvbaton.gateway.protocol.base import UnknownFields
from kvbaton.gateway.protocol.messages_api.request import MessagesRequest
from kvbaton.gateway.protocol.objects import ChatMessage
from kvbaton.gateway.protocol.requests import ChatCompletionRequest, CompletionRequest
from kvbaton.gateway.protocol.responses_api.request import ResponsesRequest
from tests.support.mesh import http, metric
from tests.support.tiny import BOS, END_OF_TURN

HI = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HI, "max_tokens": 6, "seed": 1}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ChatCompletionRequest, chat.completion_create_params.CompletionCreateParamsBase),
        (ChatMessage, chat.ChatCompletionAssistantMessageParam),
        (CompletionRequest, completion_create_params.CompletionCreateParamsBase),
        (ResponsesRequest, responses.response_create_params.ResponseCreateParamsBase),
        (MessagesRequest, anthropic_params.MessageCreateParamsBase),
    ],
)
def test_every_field_of_the_sdks_is_implemented_or_harmless_or_refused(ours, theirs):
    assert not set(theirs.__annotations__) - {
        *ours.field_names(),
        *ours.no_effect,
        *ours.unsupported_defaults,
    }


def with_message(**fields):
    return {"messages": [HI[0] | fields]}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_cache_key": "a", "safety_identifier": "b", "reasoning_effort": "low", "store": True},
        {"functions": [], "skip_special_tokens": True, "priority": 0, "bad_words": [], "echo": False},
        {
            "top_a": 0.0,
            "typical_p": 1.0,
            "mirostat": 0,
            "mirostat_tau": 5,
            "repeat_penalty": 1,
            "grammar": "",
        },
        {"cache_prompt": True, "repeat_last_n": 64, "n_predict": -1, "separate_reasoning": True},
        {"transforms": [], "provider": {"sort": "price"}, "usage": {"include": True}, "verbosity": "low"},
        {"reasoning": {"effort": "low", "exclude": False}, "thinking": {"type": "enabled"}},
        {"stop": ""},
        {"stop": [""]},
        {"max_tokens": 6.0, "n": 1.0},
        {"metadata": {"nested": {"a": 1}}, "stream_options": {"include_obfuscation": True}},
        with_message(id="m1", cache_control={"type": "ephemeral"}, provider_specific_fields={}, refusal=""),
        with_message(content=[{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]),
        with_message(content=[{"type": "input_text", "text": "Hi", "refusal": ""}]),
        with_message(content=[{"type": "refusal", "refusal": "Hi"}]),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_harmless_fields_change_nothing(mesh, fields):
    before, (status, reply) = ignored(mesh), mesh.post("chat/completions", CHAT | fields)
    assert (status, reply.get("choices")) == (200, mesh.post("chat/completions", CHAT)[1]["choices"])
    assert ignored(mesh) == before


def ignored(mesh):
    return metric(mesh.http, "kvbaton_ignored_fields_total")


def test_an_unknown_field_is_counted_and_its_name_logged_once(mesh):
    before, body = ignored(mesh), CHAT | with_message(colour="red") | {"top_x": 1, "x\nforged": 1}
    assert [mesh.post("chat/completions", body)[0] for _ in range(2)] == [200, 200]
    assert (ignored(mesh) - before, mesh.output.count(r"'colour', 'top_x', 'x\nforged'")) == (6, 1)
    many = {"messages": [HI[0] | {f"own{i}": 1} for i in range(300)]}
    assert "256 different unknown fields" in mesh.post("chat/completions", many)[1]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"max_token": 5}, "max_token", "Did you mean max_tokens?"),
        ({"topP": 0.5}, "topP", "Did you mean top_p?"),
        ({"messages": [{"role": "user", "contents": "Hi"}]}, "messages.0.contents", "Did you mean content?"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", "is not"),
        ({"suffix": "a"}, "suffix", "is not supported"),
        ({"bad_words": ["a"]}, "bad_words", "is not supported"),
        ({"functions": [{"name": "f"}]}, "functions", "is not supported"),
        ({"max_new_tokens": 5}, "max_new_tokens", "is not supported"),
        ({"max_tokens": 6.5}, "max_tokens", "integer"),
        (with_message(audio={"id": "a"}), "messages.0.audio", "is not supported"),
        (with_message(content=[{"type": "input_audio"}]), "messages.0.content.0", "'input_audio' is not"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type", "function"),
        ({"tool_choice": {"type": "custom"}}, "tool_choice", "'custom' is not supported"),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(mesh, fields, param, hint):
    status, reply = mesh.post("chat/completions", CHAT | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert hint in reply["error"]["message"]


BODIES = {
    ChatCompletionRequest: CHAT,
    CompletionRequest: {"prompt": "Hi"},
    ResponsesRequest: {"input": "Hi"},
    MessagesRequest: CHAT,
}


def parsed(kind, fields):
    return kind.parse(json.dumps(BODIES[kind] | fields).encode(), UnknownFields())


def refused(kind, fields):
    with pytest.raises(KvbatonError) as caught:
        parsed(kind, fields)
    return caught.value.param


@pytest.mark.parametrize("kind", BODIES)
def test_other_servers_samplers_and_constraints_are_refused_on_every_route(kind):
    fields = dict.fromkeys(
        ["top_a", "typical_p", "tfs_z", "top_n_sigma", "xtc_probability", "dry_multiplier"], 0.5
    )
    fields |= dict.fromkeys(
        ["mirostat", "n_predict", "n_probs", "budget_tokens", "thinking_budget_tokens"], 2
    )
    fields |= dict.fromkeys(["regex", "ebnf", "grammar", "stop_regex", "lora_path", "json_schema"], "a")
    fields |= {"no_stop_trim": True, "separate_reasoning": False, "plugins": [{"id": "web"}]}
    assert [refused(kind, {name: value}) for name, value in fields.items()] == list(fields)
    assert refused(kind, {"repeat_last_n": 64, "repetition_penalty": 1.1}) == "repeat_last_n"


@pytest.mark.parametrize("name", ["strikt", "stirct", "strcit", "stict", "strickt", "Strict", "is_strict"])
def test_a_misspelt_strict_is_refused(name):
    function = {"name": "f", name: True}
    chat_tool = {"type": "function", "function": function}
    assert refused(ChatCompletionRequest, {"tools": [chat_tool]}) == f"tools.0.function.{name}"
    assert refused(ResponsesRequest, {"tools": [function | {"type": "function"}]}) == f"tools.0.{name}"
    assert refused(MessagesRequest, {"tools": [function | {"input_schema": {}}]}) == f"tools.0.{name}"


def with_tool(function, **fields):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function} | fields]}


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        (ChatCompletionRequest, with_tool({}, strict=True), "tools.0.strict"),
        (ChatCompletionRequest, with_tool({"strict": "true"}), "tools.0.function.strict"),
        (ChatCompletionRequest, with_tool({"paramaters": {}}), "tools.0.function.paramaters"),
        (ChatCompletionRequest, with_tool({"input_schema": {}}), "tools.0.function.input_schema"),
        (
            ChatCompletionRequest,
            with_message(content=[{"type": "text", "text": "", "texts": "a"}]),
            "messages.0.content.0.texts",
        ),
        (ChatCompletionRequest, with_message(prefix=True), "messages.0.prefix"),
        (ChatCompletionRequest, {"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        (ChatCompletionRequest, {"reasoning": {"exclude": True}}, "reasoning.exclude"),
        (
            ChatCompletionRequest,
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            "thinking.budget_tokens",
        ),
        (ResponsesRequest, {"top_logprobs": 2}, "top_logprobs"),
        (ResponsesRequest, {"thinking": {"type": "disabled"}}, "thinking"),
        (ResponsesRequest, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (ResponsesRequest, {"reasoning": {"context": "some_turns"}}, "reasoning.context"),
        (ChatCompletionRequest, {"do_sample": False}, "do_sample"),
        (ChatCompletionRequest, {"do_sample": False, "temperature": 0.5}, "do_sample"),
        (ChatCompletionRequest, with_tool({"strict": False}, strict=True), "tools.0.strict"),
        (ChatCompletionRequest, with_tool({"parameters": {}}, parameters={"a": 1}), "tools.0.parameters"),
        (ResponsesRequest, with_tool({"strict": True}, name="f"), "tools.0.function"),
        (MessagesRequest, {"reasoning": {"effort": "low"}}, "reasoning"),
        (MessagesRequest, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (
            MessagesRequest,
            {"context_management": {"edits": [{"type": "clear_everything"}]}},
            "context_management.edits.0",
        ),
    ],
)
def test_a_nested_field_that_would_change_the_answer_is_refused(kind, fields, param):
    assert refused(kind, fields) == param


@pytest.mark.parametrize(
    ("kind", "fields", "variables"),
    [
        (ChatCompletionRequest, {"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        (ChatCompletionRequest, {"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        (ChatCompletionRequest, {"enable_thinking": False}, {"enable_thinking": False}),
        (
            ChatCompletionRequest,
            {"reasoning": {"effort": "low"}},
            {"enable_thinking": True, "reasoning_effort": "low"},
        ),
        (ResponsesRequest, {"enable_thinking": False}, {"enable_thinking": False}),
        (ChatCompletionRequest, {"verbosity": "low"}, {"verbosity": "low"}),
        (ResponsesRequest, {"text": {"verbosity": "low"}}, {"verbosity": "low"}),
        (MessagesRequest, with_message(output_config={"effort": "max"}), {"reasoning_effort": "max"}),
        (MessagesRequest, {"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
    ],
)
def test_fields_for_reasoning_and_verbosity_reach_the_template(kind, fields, variables):
    assert parsed(kind, fields).options()["chat_template_kwargs"] == variables


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}])
def test_do_sample_may_repeat_that_the_answer_is_greedy(kind, greedy):
    assert parsed(kind, {"do_sample": False} | greedy).options() == parsed(kind, greedy).options()


@pytest.mark.parametrize("fields", [{"strict": True}, {"parameters": {"type": "object"}}])
def test_a_tool_may_repeat_its_functions_fields(fields):
    expected = with_tool(fields)["tools"]
    assert parsed(ChatCompletionRequest, with_tool(fields, **fields)).options()["tools"] == expected
    assert parsed(ResponsesRequest, with_tool(fields, name="f", **fields)).options()["tools"] == expected


@pytest.mark.parametrize(("context", "kept"), [("auto", "abc"), ("all_turns", "abc"), ("current_turn", "bc")])
def test_reasoning_context_says_which_reasoning_is_kept(context, kept):
    a, b, c = ({"role": "assistant", "reasoning_content": text} for text in "abc")
    history, fields = (
        [*HI, a, *HI, b, {"role": "tool", "content": ""}, c],
        {"reasoning": {"context": context}},
    )
    for messages in (
        parsed(ResponsesRequest, fields).chat(history),
        parsed(ChatCompletionRequest, fields | {"messages": history}).chat(),
    ):
        assert "".join(message.get("reasoning_content", "") for message in messages) == kept
    assert a["reasoning_content"] == "a"  # the history is stored whole


USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f"}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]}
CLEAR, COMPACT = {"type": "clear_tool_uses_20250919"}, {"type": "compact_20260112"}


def above(value, type):
    return {"trigger": {"type": type, "value": value}}


@pytest.mark.parametrize(
    ("edit", "is_refused"),
    [
        (CLEAR, False),
        (CLEAR | above(180_000, "input_tokens") | {"clear_tool_inputs": True}, False),
        (CLEAR | above(10, "input_tokens"), True),
        (CLEAR | above(4, "tool_uses"), False),
        (CLEAR | above(3, "tool_uses"), True),
        (CLEAR | above(3, "tool_uses") | {"exclude_tools": ["f"]}, False),
        (CLEAR | above(3, "tool_uses") | {"keep": {"type": "tool_uses", "value": 4}}, False),
        (COMPACT, False),
        (COMPACT | above(10, "input_tokens"), True),
    ],
)
def test_an_edit_of_the_history_is_refused_only_where_it_would_be_made(mesh, edit, is_refused):
    body = {"messages": HI + [USE, RESULT] * 4, "max_tokens": 1, "context_management": {"edits": [edit]}}
    status, reply = mesh.post("messages", body)
    assert (status, "asks to shorten it" in str(reply)) == (400 if is_refused else 200, is_refused)


def test_compaction_is_refused_only_above_its_threshold(mesh):
    body = {"max_output_tokens": 1, "context_management": [{"type": "compaction", "compact_threshold": 50}]}
    assert mesh.post("responses", body | {"input": "Hi"})[0] == 200
    assert mesh.post("responses", body | {"input": "Hi" * 50})[1]["error"]["param"] == "context_management"


def test_truncation_is_refused_only_where_it_would_shorten_the_prompt(mesh):
    body = {"truncation": "auto", "max_tool_calls": 1, "max_output_tokens": 1}
    assert mesh.post("responses", body | {"input": "Hi"})[0] == 200
    assert mesh.post("responses", body | {"input": "Hi" * 5000})[1]["error"]["param"] == "truncation"


def test_special_tokens_and_stop_strings_can_be_kept(mesh):
    def text(token, **fields):
        body = {"prompt": "a", "max_tokens": 3, "logit_bias": {token: 100}} | fields
        return mesh.post("completions", body)[1]["choices"][0]["text"]

    assert (text(BOS), text(BOS, skip_special_tokens=False)) == ("", "<s>" * 3)
    assert (text(97, stop="aa"), text(97, stop="aa", include_stop_str_in_output=True)) == ("", "aa")
    assert text(END_OF_TURN, skip_special_tokens=False) == ""
    assert text(END_OF_TURN, skip_special_tokens=False, include_stop_str_in_output=True) == "<eot>"


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"add_generation_prompt": False}, "assistant: It <eot>"),
        ({"continue_final_message": True}, "assistant: It "),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant: It "),
    ],
)
def test_where_a_chats_prompt_ends(mesh, fields, ending):
    body = {"messages": [*HI, {"role": "assistant", "content": "It "}]} | fields
    tokens = json.loads(http(f"http://{mesh.http}/tokenize", body)[1])["tokens"]
    assert mesh.client.detokenize(tokens) == f"<s>user: Hi<eot>{ending}"
    assert mesh.post("chat/completions", body | {"max_tokens": 1})[1]["usage"]["prompt_tokens"] == len(tokens)
    both = {"continue_final_message": True, "add_generation_prompt": True}
    assert mesh.post("chat/completions", body | both)[1]["error"]["param"] == "continue_final_message"


def test_a_text_prompt_can_go_without_bos(mesh):
    body = {"prompt": "a", "max_tokens": 1, "add_special_tokens": False}
    assert mesh.post("completions", body)[1]["usage"]["prompt_tokens"] == 1
