"""Each tool call format, from the chat template through the grammar to the events, without a model."""

import json
import random
import shutil
import time
import typing
from contextlib import suppress

import pytest
from tokenizers import Tokenizer as HfTokenizer

from kvbaton import KvbatonError
from kvbaton.client.messages import Completion, Event
from kvbaton.client.requests import generate_request, tokenize_request
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import ToolCallParser
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.protos.v1.worker_pb2 import SampledToken
from kvbaton.router.requests.request import RouterRequest
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.requests.validation import validate
from kvbaton.router.text.input_processor import process_input
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tool_formats import TOOL_CALL_FORMATS
from tests.support.tiny import EOS

SIZE = 276
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"x": {"enum": [1, "é"]}}, "required": ["x"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def model_with(tiny, tmp_path, template, special=(), added=()):
    folder = shutil.copytree(tiny(vocab_size=SIZE), tmp_path / "model")
    hf_tokenizer = HfTokenizer.from_file(str(folder / "tokenizer.json"))
    hf_tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", *special])
    plain = ["<tool_call>", "</tool_call>", "<think>", "</think>", *added]
    hf_tokenizer.add_tokens([token for token in plain if token not in special])
    hf_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def tokenizer_with(tiny, tmp_path, template, special=(), added=(), **settings):
    folder = model_with(tiny, tmp_path, template, special, added)
    return Tokenizer.open(ModelFiles.open(str(folder)), 8192, **settings)


async def generate_choice(tokenizer, tokens_for, **options):
    prompt, sampling, format = process_input(generate_request(HI, options), tokenizer)
    sampling = validate(prompt, sampling, vocabulary=SIZE, max_model_len=8192, eos=[EOS])
    request = RouterRequest(
        "", "id", prompt, sampling, format, "", None, tokenizer, RequestTimes(time.monotonic, 0)
    )
    tokens = tokens_for(sampling.grammar)
    while request.add_token(SampledToken(id=next(tokens))):
        pass
    return Completion.of([Event.of(event, event) async for event in request.events([])]).choices[0]


def allowed(tokenizer, matcher):
    mask = int.from_bytes(tokenizer.grammars.allowed(matcher), "little")
    return [token for token in range(SIZE) if mask >> token & 1 and token != EOS + 1]


def sampler(tokenizer, rng, start=""):
    """A model that writes `start`, and then random tokens. It fails if the grammar forbids the start."""

    def tokens(grammar):
        matcher, written = tokenizer.grammars.matcher(grammar), tokenizer.encode_text(start)
        while True:
            choices = allowed(tokenizer, matcher)
            token = written.pop(0) if written else EOS if start and EOS in choices else rng.choice(choices)
            assert token in choices
            matcher.consume_token(token)
            yield token

    return tokens


def writes(tokenizer, text):
    return lambda _: iter(tokenizer.encode_text(f"{text}</s>"))


def tool(schema=SCHEMA, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


BAR, SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
DEEPSEEK = "<|tool calls begin|><|tool call begin|>function<|tool sep|>f".replace("|", BAR).replace(
    " ", SPACE
)
# A stand-in for each format's chat template, and how a call of f begins in it.
FORMATS = [
    ("<tool_call>", '<tool_call>\n{"name": "f", "arguments": {"x": '),
    ("<tool_call><parameter=", "<tool_call>\n<function=f>\n<parameter=x>\n"),
    ("[TOOL_CALLS]", '[TOOL_CALLS][{"name": "f", "arguments": {"x": '),
    ("[TOOL_CALLS][ARGS]", '[TOOL_CALLS]f[ARGS]{"x": '),
    ("<|tool_call|>", '<|tool_call|>[{"name": "f", "arguments": {"x": '),
    (DEEPSEEK, DEEPSEEK + '\n```json\n{"x": '),
    ('{"name": "f", "parameters": {}}', '{"name": "f", "parameters": {"x": '),
]
each_format = pytest.mark.parametrize(("template", "start"), FORMATS, ids=range(len(FORMATS)))


@each_format
async def test_the_grammar_allows_only_calls_in_the_templates_format(tiny, tmp_path, template, start):
    tokenizer, counts = tokenizer_with(tiny, tmp_path, template), set()
    random_allowed_tokens = sampler(tokenizer, random.Random(0))
    for _ in range(12):
        choice = await generate_choice(tokenizer, random_allowed_tokens, tools=TOOLS, tool_choice="required")
        assert tokenizer.decode(choice.token_ids, special=True).startswith(start)
        assert (choice.text, choice.finish_reason) == ("", "tool_calls")
        assert all(json.loads(call.arguments)["x"] in (1, "é") for call in choice.tool_calls)
        counts.add(len(choice.tool_calls))
    assert min(counts) == 1 < max(counts)


@pytest.mark.parametrize(
    ("template", "opening"), [("<think> <tool_call>", "<think>"), ("<tool_call><think>\n", "")]
)
async def test_reasoning_and_an_unforced_call_are_separated_from_content(tiny, tmp_path, template, opening):
    tokenizer = tokenizer_with(tiny, tmp_path, template)
    text = opening + 'Hm.</think>\n\nSo.<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call></s>'
    choice = await generate_choice(tokenizer, lambda _: iter(tokenizer.encode_text(text)), tools=TOOLS)
    assert (choice.reasoning, choice.text, choice.tool_calls[0].arguments) == ("Hm.", "So.", '{"x": 1}')


@each_format
async def test_a_strict_tool_holds_under_auto_and_plain_words_are_allowed(tiny, tmp_path, template, start):
    tokenizer, rng = tokenizer_with(tiny, tmp_path, template), random.Random(0)
    options = {"tools": [tool(strict=True), tool({"not": {"type": "null"}}, "g")], "min_tokens": 1}
    for _ in range(5):
        choice = await generate_choice(tokenizer, sampler(tokenizer, rng, start), **options)
        assert (json.loads(choice.tool_calls[0].arguments)["x"] in (1, "é"), choice.finish_reason) == (
            True,
            "tool_calls",
        )
    with pytest.raises(AssertionError):
        await generate_choice(tokenizer, sampler(tokenizer, rng, f"{start}2"), **options)
    choice = await generate_choice(tokenizer, sampler(tokenizer, rng, "It is <b>{1}</b>."), **options)
    assert (choice.text, choice.tool_calls, choice.finish_reason) == ("It is <b>{1}</b>.", [], "stop")


async def test_a_model_may_think_before_a_strict_call(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, "<think> <tool_call>")
    model = sampler(tokenizer, random.Random(0), "<think>Hm.</think>So.<tool_call>")
    choice = await generate_choice(tokenizer, model, tools=[tool(strict=True)], parallel_tool_calls=False)
    assert (choice.reasoning, choice.text, len(choice.tool_calls)) == ("Hm.", "So.", 1)


@each_format
@pytest.mark.parametrize(
    "options", [{"tool_choice": TOOLS[0]}, {"parallel_tool_calls": False}, {"tool_choice": "required"}]
)
async def test_a_call_that_is_cut_off_does_not_end_in_tool_calls(tiny, tmp_path, template, start, options):
    tokenizer = tokenizer_with(tiny, tmp_path, template)
    model, length = writes(tokenizer, start + '"é'), len(tokenizer.encode_text(start)) + 1
    choice = await generate_choice(tokenizer, model, tools=TOOLS, max_tokens=length, **options)
    assert (choice.finish_reason, len(choice.tool_calls)) == ("length", 1)
    assert (await generate_choice(tokenizer, model, tools=TOOLS, stop="é", **options)).finish_reason == "stop"


@each_format
async def test_with_none_a_call_is_neither_made_nor_shown(tiny, tmp_path, template, start):
    tokenizer = tokenizer_with(tiny, tmp_path, template)
    choice = await generate_choice(
        tokenizer, writes(tokenizer, f"{start}1}}"), tools=TOOLS, tool_choice="none"
    )
    assert (choice.text, choice.tool_calls, choice.finish_reason) == ("", [], "stop")
    person = '{"name": "Ann"}'
    assert (
        await generate_choice(tokenizer, writes(tokenizer, person), tools=TOOLS, tool_choice="none")
    ).text == person


async def test_xml_arguments_get_their_schemas_types(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, FORMATS[1][0])
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    properties = {"code": {"type": "string"}, "zip": optional, "note": optional, "on": {"type": "boolean"}}
    properties |= {"at": {"$ref": "#/$defs/Point"}, "n": {"type": "integer"}}
    schema = {
        "properties": properties,
        "$defs": {"Point": {"type": "array", "maxItems": 1, "items": {"const": 1}}},
    }
    values = {"code": ' "a"\n  <b>\n', "zip": "123", "note": None, "on": True, "at": [1], "n": 7}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    text = f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    choice = await generate_choice(tokenizer, writes(tokenizer, text), tools=[tool(schema)])
    assert json.loads(choice.tool_calls[0].arguments) == values

    start = "<tool_call>\n<function=f>\n<parameter=code>\na\n</parameter>\n<parameter=at>\n[1"
    strict = {"tools": [tool(schema, strict=True)], "tool_choice": TOOLS[0]}
    choice = await generate_choice(tokenizer, sampler(tokenizer, random.Random(1), start), **strict)
    assert json.loads(choice.tool_calls[0].arguments).items() >= {"code": "a", "at": [1]}.items()


@pytest.mark.parametrize("name", TOOL_CALL_FORMATS)
async def test_calls_that_a_format_writes_are_parsed_back(tiny, tmp_path, name):
    format = TOOL_CALL_FORMATS[name]
    tokenizer = tokenizer_with(
        tiny, tmp_path, format.template_marker, tool_call_parser=format.parser_names[0]
    )
    calls = [("f", '{"x": [1, {"y": "}"}]}'), ("g", "{}")]
    choice = await generate_choice(
        tokenizer, writes(tokenizer, format.write(calls)), tools=[tool({}), tool(name="g")]
    )
    assert (choice.text, [(call.name, call.arguments) for call in choice.tool_calls]) == ("", calls)


def test_the_flag_takes_every_formats_names_and_overrides_the_template(tiny, tmp_path):
    names = {name for format in TOOL_CALL_FORMATS.values() for name in format.parser_names}
    assert names | {"auto"} == set(typing.get_args(ToolCallParser))
    tokenizer = tokenizer_with(tiny, tmp_path, "<tool_call>", tool_call_parser="qwen3_coder")
    assert tokenizer.template.tool_call_format.name == "qwen_xml"


CALLS = [
    {"id": f"call_0123456789abcde{i}", "type": "function", "function": {"name": "f", "arguments": arguments}}
    for i, arguments in enumerate(['{"x": "first"}', '{"x": "cut'])
]
HISTORY = [*HI, {"role": "assistant", "content": "", "tool_calls": CALLS}]
HISTORY += [
    {"role": "tool", "tool_call_id": call["id"], "content": f"result{i}"} for i, call in enumerate(CALLS)
]
LOOP = "{{ tools }}{%% for m in messages %%}|{{ m.content }}"
LOOP += "{%% for c in m.tool_calls %%}{{ c.function.arguments }}%s{%% endfor %%}{%% endfor %%}"
REFUSE = "{%% if %s %%}{{ raise_exception('No') }}{%% endif %%}"


@pytest.mark.parametrize(
    "template",
    [
        "[TOOL_CALLS]" + LOOP % (REFUSE % "c.id | length != 9"),
        '"parameters": ' + LOOP % (REFUSE % "m.tool_calls | length > 1"),
        "<parameter=" + LOOP % "{{ c.function.arguments | items | list }}",
        "<tool_call>{% for t in tools %}{{ '' + t.function.description }}{% endfor %}" + LOOP % "",
        "<tool_call>{{ xml_tools }}{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}"
        + REFUSE % "loop.previtem and loop.previtem.role == m.role"
        + "{% endfor %}",
    ],
    ids=["short ids", "one call", "object arguments", "descriptions", "xml_tools", "alternating roles"],
)
def test_a_template_gets_any_history_of_calls_in_a_form_that_it_takes(tiny, tmp_path, template):
    tokenizer = tokenizer_with(tiny, tmp_path, template)
    prompt = tokenizer.decode(tokenizer.encode(tokenize_request(HISTORY, options={"tools": TOOLS})))
    assert prompt.index("enum") < prompt.index("first") < prompt.index("result0") < prompt.index("result1")
    assert ("plain words" in prompt) == template.startswith("{% for m")


async def test_a_schema_fails_a_request_only_if_its_tool_is_strict(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, "<tool_call>")
    schema = SCHEMA | {"properties": {"x": {"const": [1], "uniqueItems": True}}}
    model = sampler(tokenizer, random.Random(0))
    choice = await generate_choice(tokenizer, model, tools=[tool(schema)], tool_choice=TOOLS[0])
    assert choice.tool_calls[0].arguments == '{"x": [1]}'
    with pytest.raises(KvbatonError, match="The tool f has a constraint at #/properties/x/uniqueItems"):
        await generate_choice(tokenizer, model, tools=[tool(schema, strict=True)])


@pytest.mark.parametrize(("template", "start"), FORMATS[:-1], ids=range(len(FORMATS) - 1))
async def test_no_markup_is_returned_as_text_wherever_calls_are_cut(tiny, tmp_path, template, start):
    tokenizer = tokenizer_with(tiny, tmp_path, template)
    format = tokenizer.template.tool_call_format
    text, first = format.write([("f", '{"x": 1}')]), len(tokenizer.encode_text(format.opening))
    for length in range(first, len(tokenizer.encode_text(text))):
        choice = await generate_choice(tokenizer, writes(tokenizer, text), tools=TOOLS, max_tokens=length)
        assert (choice.text, choice.finish_reason) == ("", "length"), length


@pytest.mark.parametrize(
    ("schema", "tags", "arguments"),
    [
        ({"properties": {"a": {"type": "array"}}}, '["</parameter>"]', {"a": ["</parameter>"]}),
        ({"properties": {"a": {"type": "string", "format": "path"}}}, "/x", {"a": "/x"}),
        ({"properties": {"z": {"minimum": 5, "maximum": 2, "type": "number"}, "a": True}}, "1", {"a": 1}),
        ({"additionalProperties": {"type": "string"}}, "x", {"a": "x"}),
    ],
)
async def test_xml_calls_under_a_grammar(tiny, tmp_path, schema, tags, arguments):
    tokenizer = tokenizer_with(tiny, tmp_path, FORMATS[1][0])
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{tags}\n</parameter>\n</function>"
    model = sampler(tokenizer, random.Random(0), text)
    choice = await generate_choice(tokenizer, model, tools=[tool(schema)], tool_choice=TOOLS[0])
    assert json.loads(choice.tool_calls[0].arguments) == arguments


@pytest.mark.parametrize(
    ("schema", "fitting"),
    [
        ({"type": "boolean"}, [True, False]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, [None]),
        ({"enum": [1, False]}, [False]),
        ({"type": "integer"}, []),
    ],
)
async def test_xml_calls_may_have_pythons_constants_where_they_fit(tiny, tmp_path, schema, fitting):
    tokenizer, strict = tokenizer_with(tiny, tmp_path, FORMATS[1][0]), tool({"properties": {"x": schema}})
    written = []
    for value in (True, False, None):
        model = sampler(tokenizer, random.Random(0), f"{FORMATS[1][1]}{value}\n</parameter>")
        with suppress(AssertionError):
            choice = await generate_choice(tokenizer, model, tools=[strict], tool_choice=strict)
            written.append(json.loads(choice.tool_calls[0].arguments)["x"])
    assert written == fitting


def test_templates_that_need_a_list_of_tools_or_an_answer_to_every_question(tiny, tmp_path):
    questions = "messages | selectattr('role', 'eq', 'user') | list | length"
    answers = "messages | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list | length"
    template = "[TOOL_CALLS]{{ tools | length }}" + REFUSE % f"{questions} != {answers} + 1" + LOOP % ""
    tokenizer = tokenizer_with(tiny, tmp_path, template)
    request = tokenize_request([*HISTORY, *HI, *HI], options={"tools": TOOLS, "tool_choice": "none"})
    assert tokenizer.decode(tokenizer.encode(request)).endswith("result1||Hi\n\nHi")


def test_a_template_cannot_complete_a_special_token_that_an_arguments_name_begins(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, "<parameter=" + LOOP % "{{ c.function.arguments | first }}>")
    call = {"id": "1", "function": {"name": "f", "arguments": '{"</s": 1}'}}
    ids = tokenizer.encode(tokenize_request([*HI, {"role": "assistant", "tool_calls": [call]}]))
    assert (EOS in ids, tokenizer.decode(ids).endswith("</s>")) == (False, True)


async def test_choices_share_their_stop_strings(tiny, tmp_path, monkeypatch):
    tokenizer, built = tokenizer_with(tiny, tmp_path, "Hi"), []
    build = tokenizer.stop_strings
    monkeypatch.setattr(tokenizer, "stop_strings", lambda stops: built.append(list(stops)) or build(stops))
    sampling = Sampling(n=3, max_tokens=9, stop=["a[ARGS]"])
    times = RequestTimes(time.monotonic, 0)
    request = RouterRequest("", "id", [0], sampling, None, "", None, tokenizer, times)
    a, marker = tokenizer.encode_text("a[ARGS]")
    for choice, token in [(0, a), (1, marker), (0, marker)]:
        request.add_token(SampledToken(choice=choice, id=token))
    assert (built, [choice.stop_string for choice in request.choices]) == ([["a[ARGS]"]], ["a[ARGS]", "", ""])
