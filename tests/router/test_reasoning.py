"""--reasoning-parser, from the chat template to the events, without a model."""

import pytest

from kvbaton.protos.v1.router_pb2 import AnswerFormat, Event
from kvbaton.router.text.tool_call_parser import ToolCallParser
from tests.router.test_tool_call_formats import generate_choice, sampler, tokenizer_with, tool, writes

ONLY_END = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
NO_TAGS = "{{ messages[0].content }}"
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("parser", "template", "options", "output", "expected"),
    [
        ("auto", ONLY_END, {}, "<think>\nHm\n</think>\n\nSo", ("Hm", "So")),
        ("auto", ONLY_END, {}, "So", ("", "So")),
        ("auto", NO_TAGS, {}, "<think>Hm</think>So", ("", "<think>Hm</think>So")),
        ("auto", NO_TAGS + "<think>\n", {}, "<think>Hm</think>So", ("Hm", "So")),
        ("deepseek_r1", NO_TAGS, {}, "<think>Hm</think>So", ("Hm", "So")),
        ("deepseek_r1", ONLY_END, {}, "Hm</think>So", ("Hm", "So")),
        ("deepseek_r1", ONLY_END, OFF, "Hm", ("Hm", "")),
        ("deepseek_r1", NO_TAGS + "<think></think>\n\n", {}, "So", ("", "So")),
        ("deepseek_r1", NO_TAGS, {"continue_final_message": True}, "So", ("", "So")),
        ("qwen3", NO_TAGS, {}, "Hm</think>So", ("Hm", "So")),
        ("qwen3", NO_TAGS, OFF, "So", ("", "So")),
        ("kimi_k2", NO_TAGS, {"chat_template_kwargs": {"thinking": False}}, "So", ("", "So")),
        ("minimax_m2", NO_TAGS, OFF, "Hm</think>So", ("Hm", "So")),
        ("deepseek_v3", NO_TAGS, {}, "So", ("", "So")),
        ("gemma4", NO_TAGS, {}, "<|channel>thought\nHm<channel|>So", ("Hm", "So")),
        ("qwen3", NO_TAGS, OFF, "<think>Hm</think>So", ("Hm", "So")),
    ],
)
async def test_reasoning_is_split_from_the_answer(
    tiny, tmp_path, parser, template, options, output, expected
):
    tokenizer = tokenizer_with(tiny, tmp_path, template, reasoning_parser=parser)
    choice = await generate_choice(tokenizer, writes(tokenizer, output), **options)
    assert (choice.reasoning, choice.text) == expected


async def test_a_constrained_answer_is_never_taken_for_reasoning(tiny, tmp_path):
    tokenizer = tokenizer_with(tiny, tmp_path, ONLY_END, reasoning_parser="deepseek_r1")
    choice = await generate_choice(tokenizer, sampler(tokenizer, None, "So"), regex="So")
    assert (choice.reasoning, choice.text) == ("", "So")


CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("template", "tools", "output", "expected"),
    [
        (NO_TAGS, [tool()], CALL, ("", ["f"])),
        (NO_TAGS, [tool()], f"Hm\n{CALL}", ("Hm", ["f"])),
        (NO_TAGS, [tool()], f"Hm</think>{CALL}", ("Hm", ["f"])),
        (NO_TAGS, [], CALL, (CALL, [])),
        (NO_TAGS, [tool()], f"<think>{CALL}</think>", (CALL, [])),
        (NO_TAGS + "<think>\n", [tool()], f"{CALL}</think>", (CALL, [])),
    ],
)
async def test_a_call_ends_reasoning_that_no_tag_has_opened(
    tiny, tmp_path, template, tools, output, expected
):
    tokenizer = tokenizer_with(tiny, tmp_path, template, reasoning_parser="qwen3")
    choice = await generate_choice(tokenizer, writes(tokenizer, output), tools=tools)
    assert (choice.reasoning, [call.name for call in choice.tool_calls], choice.text) == (*expected, "")


@pytest.mark.parametrize("size", [1, 5, 100])
def test_a_call_ends_reasoning_in_chunks_of_any_size(size):
    format = AnswerFormat(thinking=True, thinking_begun=True, dialect="qwen", tools=["f"])
    parser, event, text = ToolCallParser(format, "", is_opened=False), Event(), f"a <tool b\n{CALL}"
    for start in range(0, len(text), size):
        parser.push(text[start : start + size], start + size >= len(text), event)
    assert (event.reasoning, event.text, event.tool_calls[0].arguments) == ("a <tool b", "", "{}")
