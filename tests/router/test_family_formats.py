"""How gpt-oss, Gemma 4, GLM, DeepSeek, Kimi, MiniMax, LFM2 and Nemotron Nano write reasoning and calls."""

import functools
import json
import random
from typing import NamedTuple

import jsonschema
import pytest

from kvbaton import KvbatonError
from kvbaton.client.requests import generate_request
from kvbaton.router.text.chat_template import ChatTemplate
from kvbaton.router.text.input_processor import process_input
from kvbaton.router.text.tool_formats import TOOL_CALL_FORMATS
from tests.router.test_tool_call_formats import (
    BAR,
    HI,
    SPACE,
    generate_choice,
    sampler,
    tokenizer_with,
    tool,
    writes,
)
from tests.router.test_tool_call_parser import split
from tests.support.talk import GEMMA4, HARMONY, HARMONY_TOKENS, KIMI

ARGUMENTS = {"a": ' <b> "é",\n', "n": -1.5, "o": {"k": ["x", True, None]}}
OBJECT, JSON = json.dumps(ARGUMENTS["o"]), json.dumps(ARGUMENTS, ensure_ascii=False)
TEXT, Q = ARGUMENTS["a"], '<|"|>'
PROPERTIES = {"a": {"type": "string"}, "n": {"type": "number"}, "o": {"type": "object"}}
SCHEMA = {"properties": PROPERTIES, "required": ["n"], "additionalProperties": False}
ANALYSIS, FINAL, NEXT = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|start|>assistant"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
DSML, MARK = f"{BAR}DSML{BAR}", "]<]minimax[>["
V31 = [
    f"<{BAR}tool {words}{BAR}>".replace(" ", SPACE)
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
]
K2 = [
    f"<|tool_call{words}|>"
    for words in ("s_section_begin", "_begin", "_argument_begin", "_end", "s_section_end")
]


class Family(NamedTuple):
    template: str
    tokens: list[str]
    calls: str  # of f with ARGUMENTS, and of g with none
    before: str = "<think>Hm.</think>So."


def tags(form):
    values = [("a", TEXT, "true"), ("n", -1.5, "false"), ("o", OBJECT, "false")]
    return "".join(form.format(key=key, value=value, is_text=is_text) for key, value, is_text in values)


def dsml(block):
    parameters = tags('<#parameter name="{key}" string="{is_text}">{value}</#parameter>\n')
    calls = (
        f'<#{block}>\n<#invoke name="f">\n{parameters}</#invoke>\n<#invoke name="g">\n</#invoke>\n</#{block}>'
    )
    return Family(f"<think>{{% set t = '{DSML}' %}}{block}>", [DSML], calls.replace("#", DSML))


def glm(newline):
    pair = f"<arg_key>{{key}}</arg_key>{newline}<arg_value>{{value}}</arg_value>{newline}"
    tokens = [
        f"<{end}{name}>" for end in ("", "/") for name in ("tool_call", "arg_key", "arg_value", "think")
    ]
    calls = f"<tool_call>f{newline}{tags(pair)}</tool_call>{newline}<tool_call>g{newline}</tool_call>"
    return Family(f"<think><tool_call>{pair}", tokens, calls)


FAMILIES = {
    "harmony": Family(
        HARMONY,
        HARMONY_TOKENS,
        f"{TO_F}{JSON}<|call|>{NEXT} to=functions.g<|channel|>commentary json<|message|>{{}}<|call|>",
        f"{ANALYSIS}Hm.<|end|>{NEXT}<|channel|>commentary<|message|>So.<|end|>{NEXT}",
    ),
    "gemma4": Family(
        GEMMA4,
        ["<|tool_call>", "<tool_call|>", Q, "<|channel>", "<channel|>", "<|tool_response>"],
        f"<|tool_call>call:f{{a:{Q}{TEXT}{Q},n:-1.5,o:{{k:[{Q}x{Q},true,null]}}}}<tool_call|>"
        "<|tool_call>call:g{}<tool_call|>",
        "<|channel>thought\nHm.\n<channel|>So.",
    ),
    "glm45": glm("\n"),
    "glm47": glm(""),
    "deepseek_v31": Family(
        f"<think>{V31[0]}{{{{ '{V31[1]}' ~ name ~ '{V31[2]}' }}}}",
        V31,
        "{0}{1}f{2}{json}{3}{1}g{2}{{}}{3}{4}".format(*V31, json=JSON),
    ),
    "deepseek_v32": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "kimi_k2": Family(
        f"<think>.{KIMI}",
        K2,
        "{0}{1}functions.f:12{2}{json}{3}{1}functions.g:13{2}{{}}{3}{4}".format(*K2, json=JSON),
    ),
    "minimax_m2": Family(
        "<think><minimax:tool_call>",
        ["<minimax:tool_call>", "</minimax:tool_call>"],
        '<minimax:tool_call>\n<invoke name="f">\n'
        + tags('<parameter name="{key}">{value}</parameter>\n')
        + '</invoke>\n<invoke name="g">\n</invoke>\n</minimax:tool_call>',
    ),
    "minimax_m3": Family(
        MARK,
        [MARK, "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"],
        (
            f'#<tool_call>\n#<invoke name="f">#<a>{TEXT}#</a>#<n>-1.5#</n>'
            "#<o>#<k>#<item>x#</item>#<item>true#</item>#<item>null#</item>#</k>#</o>#</invoke>\n"
            '#<invoke name="g">#</invoke>\n#</tool_call>'
        ).replace("#", MARK),
        "<mm:think>Hm.</mm:think>So.",
    ),
    "lfm2": Family(
        "</think>List of tools: ",
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        r"""<|tool_call_start|>[f(a=" <b> \"é\",\n", n=-1.5, o={"k": ['x', True, None]}), g()]"""
        "<|tool_call_end|>",
    ),
    "nemotron": Family(
        "<think><TOOLCALL>",
        ["<TOOLCALL>", "</TOOLCALL>"],
        f'<TOOLCALL>[{{"name": "f", "arguments": {JSON}}}, {{"name": "g", "arguments": {{}}}}]</TOOLCALL>',
    ),
}
each_family = pytest.mark.parametrize("name", FAMILIES)
each_kind_of_marker = pytest.mark.parametrize(
    "kind", ["special", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("added", "text"))]
)


@pytest.fixture(scope="module")
def tokenizer_of(tiny, tmp_path_factory):
    """`kind` says what the family's markers are in the tokenizer."""

    @functools.cache
    def make(name, kind="special"):
        tokens = {} if kind == "text" else {kind: FAMILIES[name].tokens}
        return tokenizer_with(tiny, tmp_path_factory.mktemp(name), FAMILIES[name].template, **tokens)

    return make


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


def tools(**fields):
    return [tool(SCHEMA, **fields), tool({}, "g", **fields)]


@each_family
@each_kind_of_marker
async def test_reasoning_text_and_calls_are_parsed_and_the_grammars_allow_them(tokenizer_of, name, kind):
    tokenizer, family, both = tokenizer_of(name, kind), FAMILIES[name], [("f", ARGUMENTS), ("g", {})]
    assert tokenizer.template.tool_call_format.name == name
    whole = family.before + family.calls
    for model, options, start in [
        (writes(tokenizer, whole), {"tools": tools()}, ("Hm.", "So.")),
        (sampler(tokenizer, None, whole), {"tools": tools(strict=True)}, ("Hm.", "So.")),
        (sampler(tokenizer, None, family.calls), {"tools": tools(), "tool_choice": "required"}, ("", "")),
    ]:
        choice = await generate_choice(tokenizer, model, **options)
        assert (choice.reasoning, choice.text, calls_of(choice)) == (*start, both)
        assert choice.finish_reason == "tool_calls"
    wrong = sampler(tokenizer, None, whole.replace("-1.5", "true"))
    with pytest.raises(AssertionError):
        await generate_choice(tokenizer, wrong, tools=tools(strict=True))
    choice = await generate_choice(tokenizer, writes(tokenizer, whole), tools=tools(), tool_choice="none")
    assert (choice.reasoning, choice.text, choice.tool_calls) == ("Hm.", "So.", [])


def answer_format(name):
    format = TOOL_CALL_FORMATS[name]
    types = ['{"a": ["text"]}', "{}"]
    return {
        "dialect": name,
        "thinking": True,
        "parameter_types": types,
        "reasoning_format": format.reasoning_format,
    }


@each_family
def test_parsing_does_not_depend_on_the_pieces(name):
    whole, rng = FAMILIES[name].before + FAMILIES[name].calls, random.Random(0)
    for _ in range(3):  # with a part left out or repeated
        text = whole[: rng.randrange(len(whole))] + whole[rng.randrange(len(whole)) :]
        assert split(answer_format(name), [*text, ""])[0] == split(answer_format(name), [text])[0], text


@pytest.mark.slow
@each_family
async def test_no_markup_is_returned_as_text_wherever_the_answer_is_cut(tokenizer_of, name):
    tokenizer, family = tokenizer_of(name), FAMILIES[name]
    model, opening = writes(tokenizer, family.before + family.calls), TOOL_CALL_FORMATS[name].opening
    first, last = (len(tokenizer.encode_text(family.before + end)) for end in (opening, family.calls))
    for length in range(first, last, 5):
        choice = await generate_choice(tokenizer, model, tools=tools(), max_tokens=length)
        assert (choice.text, choice.finish_reason) == ("So.", "length"), length


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("gemma4", "<|channel>tho", ""),
        ("deepseek_v32", f"So.\n\n<{DSML}func", "So."),
        ("deepseek_v32", "1 <", "1 <"),
        ("minimax_m3", f"So.{MARK}", "So."),
    ],
)
async def test_a_marker_of_several_tokens_that_is_cut_is_not_text(tokenizer_of, name, text, content):
    tokenizer = tokenizer_of(name)
    length = len(tokenizer.encode_text(text))
    choice = await generate_choice(tokenizer, writes(tokenizer, text), tools=tools(), max_tokens=length)
    assert (choice.text, choice.finish_reason) == (content, "length")


POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 3}}}
BOUNDED = {
    "properties": {
        "word": {"type": "string", "minLength": 1, "maxLength": 2},
        "code": {"type": "string", "pattern": "^[a-c]</$"},
        "on": {"type": ["boolean", "null"]},
        "never": False,
        "unit": {"type": "string", "enum": ["c", "c'f"]},
        "at": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "minItems": 1, "maxItems": 2},
        "mode": {"anyOf": [{"const": "1"}, {"enum": [1, 12]}]},
    },
    "required": ["at", "word"],
    "additionalProperties": False,
    "$defs": {"Point": POINT | {"additionalProperties": False}},
}


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("kind", ["special", "text"])
async def test_whatever_the_grammar_allows_fits_the_schema(tokenizer_of, name, kind):
    tokenizer = tokenizer_of(name, kind)
    model, strict = sampler(tokenizer, random.Random(0)), tool(BOUNDED, strict=True)
    for _ in range(2):
        choice = await generate_choice(tokenizer, model, tools=[strict], tool_choice=strict)
        assert (choice.text, choice.finish_reason, len(choice.tool_calls)) == ("", "tool_calls", 1)
        jsonschema.validate(json.loads(choice.tool_calls[0].arguments), BOUNDED)


@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
async def test_a_constraint_on_all_the_arguments_is_enforced_as_json(tokenizer_of, name):
    strict = tool({"enum": [{"a": "x"}, {"b": [1]}], "minProperties": 0, "maxItems": 1}, strict=True)
    model = sampler(tokenizer_of(name), random.Random(0))
    choice = await generate_choice(tokenizer_of(name), model, tools=[strict], tool_choice=strict)
    assert (calls_of(choice)[0][1] in ({"a": "x"}, {"b": [1]}), choice.text) == (True, "")


@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
async def test_a_choice_of_integers_has_no_fraction(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    strict = tool({"properties": {"x": {"type": "integer", "enum": [1.5, 2]}}}, strict=True)
    two, fraction = (TOOL_CALL_FORMATS[name].write([("f", f'{{"x": {x}}}')]) for x in (2, 1.5))
    choice = await generate_choice(tokenizer, sampler(tokenizer, None, two), tools=[strict])
    assert calls_of(choice) == [("f", {"x": 2})]
    with pytest.raises(AssertionError):
        await generate_choice(tokenizer, sampler(tokenizer, None, fraction), tools=[strict])


@pytest.mark.parametrize("name", ["glm47", "minimax_m2", "deepseek_v32"])
@each_kind_of_marker
async def test_a_choice_of_strings_may_have_the_end_tag_and_has_no_number(tokenizer_of, name, kind):
    tokenizer, text = tokenizer_of(name, kind), f"a{TOOL_CALL_FORMATS[name].value_end}b"
    model = sampler(tokenizer, random.Random(0))
    for choices, value in [([text], text), ([1, 2, 3, "a"], "a")]:
        schema = {"properties": {"x": {"type": "string", "enum": choices}}, "required": ["x"]}
        strict = tool(schema, strict=True)
        choice = await generate_choice(tokenizer, model, tools=[strict], tool_choice=strict)
        assert (calls_of(choice), choice.text) == ([("f", {"x": value})], "")


@pytest.mark.parametrize("text", ["</think>", "é<arg_key></s>é"])
async def test_a_constraint_may_spell_out_an_added_token(tokenizer_of, text):
    tokenizer = tokenizer_of("glm47")
    model = sampler(tokenizer, random.Random(0))
    assert (await generate_choice(tokenizer, model, choice=[text])).text == text
    assert json.loads((await generate_choice(tokenizer, model, json_schema={"const": text})).text) == text


@pytest.mark.parametrize(
    ("start", "end"),
    [("<think>", "</think>"), ("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "<channel|>")],
)
def test_a_constraint_closes_the_reasoning_in_the_templates_style(tiny, tmp_path, start, end):
    tokenizer = tokenizer_with(tiny, tmp_path, f"{{{{ {start!r} }}}}")
    prompt, _, _ = process_input(generate_request(HI, {"regex": "So"}), tokenizer)
    assert tokenizer.decode(prompt, special=True) == start + end


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<|channel|>final No marker", "", "No marker"),
        ("<|channel|>analysis No marker <|e", "No marker", ""),
        ("to=5 is right", "", "to=5 is right"),
        ("<|channel|>commentary to=funct", "", ""),
        ("<|channel|>commentary to=functions.f js", "", ""),
        ("<|channel|>analysis to=browser.open co", "", ""),
        (f"{FINAL}a<|end|><|start|>assi", "", "a"),
        (f"{FINAL}a<|end|><|start|>user Made up", "", "a"),
    ],
)
async def test_harmony_that_is_cut_in_a_header_keeps_only_its_text(
    tokenizer_of, kind, text, reasoning, content
):
    tokenizer = tokenizer_of("harmony", kind)
    length = len(tokenizer.encode_text(text))
    choice = await generate_choice(tokenizer, writes(tokenizer, text), tools=tools(), max_tokens=length)
    assert (choice.reasoning, choice.text, choice.finish_reason) == (reasoning, content, "length")


@pytest.mark.parametrize("name", ["glm47", "minimax_m2", "minimax_m3", "deepseek_v32"])
@each_kind_of_marker
@pytest.mark.parametrize("arguments", [{"a": "Oslo", "b": "c"}, {"a": None, "b": None}], ids=["text", "null"])
async def test_a_string_that_may_be_null_needs_no_quotes(tokenizer_of, name, kind, arguments):
    a = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    b = {"type": ["string", "null"], "enum": ["c", None]}
    tokenizer, strict = tokenizer_of(name, kind), tool({"properties": {"a": a, "b": b}}, strict=True)
    model = sampler(tokenizer, None, TOOL_CALL_FORMATS[name].write([("f", json.dumps(arguments))]))
    assert calls_of(await generate_choice(tokenizer, model, tools=[strict])) == [("f", arguments)]


@each_kind_of_marker
@pytest.mark.parametrize("strict", [False, True])
async def test_nested_tags_get_their_schemas_types(tokenizer_of, kind, strict):
    tokenizer, reference = tokenizer_of("minimax_m3", kind), {"$ref": "#/$defs/Node"}
    node = {"item": {"type": "string"}, "ids": {"type": "array", "items": {"type": "integer"}}}
    schema = {
        "properties": {
            "all": {"type": "array", "items": reference},
            "none": {"type": "array", "items": {"anyOf": []}},
            "one": {"anyOf": [reference, {"type": "null"}]},
        },
        "$defs": {"Node": {"type": "object", "properties": node | {"next": reference}}},
    }
    arguments = {"all": [{"item": "1", "ids": [1, 2]}, {"item": "", "ids": []}], "none": [], "one": {}}
    text = TOOL_CALL_FORMATS["minimax_m3"].write([("f", json.dumps(arguments))])
    model = sampler(tokenizer, None, text) if strict else writes(tokenizer, text)
    choice = await generate_choice(tokenizer, model, tools=[tool(schema, strict=strict)])
    assert calls_of(choice) == [("f", arguments)]


CALL_F, PYTHON = "<|tool_call>call:f", "<|tool_call_start|>[f({})]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "arguments"),
    [
        ("harmony", f"{ANALYSIS}a<|end|>{NEXT}{FINAL} b\n<|return|>c", "a", " b\n", None),
        ("harmony", f"{ANALYSIS}a<|end|>{NEXT}{ANALYSIS}b<|end|>{NEXT}{FINAL}c", "a\nb", "c", None),
        ("harmony", "No header", "", "No header", None),
        ("harmony", "<|channel|>final No marker", "", "No marker", None),
        ("harmony", "to=5 is right", "", "to=5 is right", None),
        ("harmony", "<|channel|>final Call move(to=home)", "", "Call move(to=home)", None),
        ("harmony", "<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}", None),
        ("harmony", "<|channel|>analysis to=functions.f code<|message|>{}", "", "", {}),
        ("harmony", "<|channel|>analysis to=python code<|message|>1<|call|>", "1", "", None),
        ("harmony", f"{TO_F}{{}}<|call|>{NEXT}{FINAL}Made up", "", "", {}),
        ("harmony", f"{FINAL}a<|end|><|start|>user<|message|>Made up", "", "a", None),
        ("gemma4", "<|channel>thought\n<channel|>a", "", "a", None),
        ("gemma4", f"{CALL_F}{{}}<tool_call|><|tool_response>Made up", "", "", {}),
        (
            "gemma4",
            f'{CALL_F}{{ a b: c d, {Q}e:{Q}:None,"g":"\\n",}}',
            "",
            "",
            {"a b": "c d", "e:": None, "g": "\n"},
        ),
        ("gemma4", f"{CALL_F}{{a:{Q}\\n}}{Q}}}", "", "", {"a": "\\n}"}),
        ("gemma4", "<|tool_call>call:h{}", "", "<|tool_call>call:h{}", None),
        (
            "lfm2",
            PYTHON.format(r"a='it's \'\x41\u00e9\d', b=(1, 2)"),
            "",
            "",
            {"a": "it's 'Aé\\d", "b": [1, 2]},
        ),
        ("glm47", "<tool_call>f is a tool", "", "<tool_call>f is a tool", None),
        (
            "glm47",
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1\n</arg_value>\n</tool_call>",
            "",
            "",
            {"a": "1\n"},
        ),
        ("minimax_m3", "</mm:think>a", "", "a", None),
        ("kimi_k2", "<think>a{}{} functions.f:0 {} {{}} {}{}".format(*K2), "a", "", {}),
    ],
)
def test_the_other_forms_that_models_write(name, text, reasoning, content, arguments):
    for pieces in ([text], [*text, ""]):
        choice, _ = split(answer_format(name), pieces)
        calls = [] if arguments is None else [("f", arguments)]
        assert (choice.reasoning, choice.text, calls_of(choice)) == (reasoning, content, calls)


def test_arguments_that_are_nested_without_end_stop_being_parsed():
    choice, _ = split(answer_format("gemma4"), [f"{CALL_F}{{a:" + "[" * 5000])
    assert choice.tool_calls[0].arguments == '{"a": ' + "[" * 64
    tags = f'{MARK}<tool_call>{MARK}<invoke name="f">' + f"{MARK}<item>" * 5000
    assert split(answer_format("minimax_m3"), [tags])[0].tool_calls[0].arguments == '{"item": ' + "[" * 65


async def test_harmony_without_tools(tokenizer_of):
    tokenizer = tokenizer_of("harmony")
    choice = await generate_choice(tokenizer, writes(tokenizer, f"{ANALYSIS}Hm.<|end|>{NEXT}{FINAL}So."))
    assert (choice.reasoning, choice.text) == ("Hm.", "So.")
    prompt, _, _ = process_input(generate_request(HI, {"regex": "So"}), tokenizer)
    assert tokenizer.decode(prompt, special=True).endswith(NEXT + FINAL)
    continued = await generate_choice(tokenizer, writes(tokenizer, " to=5"), continue_final_message=True)
    assert continued.text == " to=5"


async def test_harmony_with_tools_and_a_constraint_on_the_text(tokenizer_of):
    tokenizer = tokenizer_of("harmony")
    choice = await generate_choice(
        tokenizer, sampler(tokenizer, None, f"{FINAL}So"), regex="So", tools=tools()
    )
    assert (choice.text, choice.finish_reason) == ("So", "stop")


async def test_the_markers_of_another_format_are_not_shown(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, "<tool_call>", special=["<|end|>"])
    assert (await generate_choice(tokenizer, writes(tokenizer, "a<|end|>"), tools=tools())).text == "a"


async def test_a_prompt_may_open_gemmas_reasoning(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, "<|channel>thought\n", special=FAMILIES["gemma4"].tokens)
    choice = await generate_choice(tokenizer, writes(tokenizer, "Hm.<channel|>So."))
    assert (choice.reasoning, choice.text) == ("Hm.", "So.")


def test_harmony_is_not_mixed_with_another_format(tiny, tmp_path):
    named = tokenizer_with(tiny, tmp_path / "named", "Hi", reasoning_parser="openai_gptoss")
    assert named.template.tool_call_format.name == "harmony"
    with pytest.raises(KvbatonError, match="cannot be mixed"):
        tokenizer_with(tiny, tmp_path, HARMONY, tool_call_parser="hermes")


CALLS = [{"id": f"call_{i}", "function": {"name": "f", "arguments": {"x": i}}} for i in (1, 2)]
ROUND = [*HI, {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": CALLS}]
ROUND += [{"role": "tool", "content": f"r{i}", "tool_call_id": f"call_{i}"} for i in (1, 2)]
RESULT = "<|call|><|start|>tool<|message|>r{}<|end|><|start|>assistant"
TEXT_ARGUMENTS = (
    "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    f"{{{{ '{V31[0]}' + c.function.name + '{V31[2]}' + c.function.arguments }}}}{{% endfor %}}{{% endfor %}}"
)


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (
            HARMONY,
            FAMILIES["harmony"].before + "".join(f'{TO_F}{{"x": {i}}}{RESULT.format(i)}' for i in (1, 2)),
        ),
        (
            GEMMA4,
            f"{FAMILIES['gemma4'].before}{CALL_F}{{x:1}}<tool_call|>{CALL_F}{{x:2}}<tool_call|>(r1)(r2)",
        ),
        (
            KIMI,
            f'So.{K2[0]}functions.f:0{{"x": 1}}functions.f:1{{"x": 2}}'
            "r1(functions.f:0=functions.f:0)r2(functions.f:1=functions.f:1)",
        ),
        (TEXT_ARGUMENTS, 'So.{0}f{2}{{"x": 1}}{0}f{2}{{"x": 2}}r1r2'.format(*V31)),
    ],
    ids=["harmony", "gemma4", "kimi", "text arguments"],
)
def test_an_answer_that_is_sent_back_is_rendered_as_the_model_wrote_it(template, end):
    with_default = tool({"properties": {"x": {"enum": [1, 2], "default": 1}}})
    assert ChatTemplate(template, {}).render(ROUND, [with_default], {})[-len(end) :] == end


def test_kimis_results_are_in_the_order_of_their_calls():
    template, swapped = ChatTemplate(KIMI, {}), [*ROUND[:2], ROUND[3], ROUND[2]]
    assert template.render(swapped, tools(), {}) == template.render(ROUND, tools(), {})


def test_a_template_may_call_enable_thinking_thinking():
    template = ChatTemplate("{{ thinking }}", {})
    assert template.render(HI, [], {"enable_thinking": True}) == "True"
    assert template.render(HI, [], {"enable_thinking": True, "thinking": False}) == "False"
    assert ChatTemplate("{{ thinking_mode }}", {}).render(HI, [], {"enable_thinking": False}) == "disabled"


def test_enable_thinking_does_not_turn_on_a_templates_instructions():
    template = ChatTemplate("{{ 'Answer in <response>. ' if thinking }}{{ messages[0].content }}", {})
    assert template.render(HI, [], {"enable_thinking": True}) == "Hi"
    assert template.render(HI, [], {"thinking": True}) == "Answer in <response>. Hi"
