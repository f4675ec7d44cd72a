from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.client.messages import Completion, Event
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.router.text.tool_call_parser import ToolCallParser

ARGUMENTS = r'{"a": ["}\"", {"b": "\\"}], "c": "</tool_call>"}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]
QWEN, LLAMA, MISTRAL, ARGS = ({"dialect": name} for name in ("qwen", "llama", "mistral", "mistral_args"))
XML = {"dialect": "qwen_xml", "parameter_types": ['{"a": ["text"]}', "{}"]}
TAGS = "<function=f>\n<parameter=a>\nx\n\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"
CASES = [
    ({"thinking": True}, "\n<think>\nSo.\n</think>\n\nYes <think>", "So.", "Yes <think>", []),
    ({"thinking": True}, " <thin", "", " <thin", []),
    ({"thinking_begun": True}, "Still </th", "Still </th", "", []),
    (QWEN, f"Wait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>", "", "Wait.", BOTH),
    (QWEN | {"thinking": True}, f"<think>a</think><tool_call>{G}</tool_call> Done ", "a", "Done ", BOTH[1:]),
    (QWEN | {"one_call": True}, f"<tool_call>{F}</tool_call><tool_call>{G}", "", "", BOTH[:1]),
    (QWEN, '<tool_call>{"arguments": {"x": 1}, "name": "f"}</tool_call>', "", "", [("f", '{"x": 1}')]),
    (
        QWEN,
        '<tool_call> {"name": "h", "arguments": {}} <tool',
        "",
        '<tool_call> {"name": "h", "arguments": {}} <tool',
        [],
    ),
    (QWEN, '<tool_call>{"name": "f", "arguments": {"cut', "", "", [("f", '{"cut')]),
    (QWEN, f"<tool_call>[{F}, {G}]</tool_call>", "", "", BOTH),
    (QWEN, f"<tool_call>h</tool_call><tool_call>{G}</tool_call>", "", "<tool_call>h</tool_call>", BOTH[1:]),
    (QWEN, f"<tool_call>{F[:-1]}</tool_call><tool_call>{G}</tool_call>", "", "", BOTH),
    (QWEN, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", "", BOTH[1:]),
    (XML, "<tool_call><function=g></tool_call>", "", "", BOTH[1:]),
    (ARGS, f"So.[TOOL_CALLS]f[CALL_ID]a1[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", "", "So.", BOTH),
    (ARGS, "[TOOL_CALLS]h[ARGS]{}", "", "[TOOL_CALLS]h[ARGS]{}", []),
    (XML, f"<tool_call>\n{TAGS}\n</tool_call> Done", "", "Done", [("f", '{"a": "x\\n", "b": 2}')]),
    (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), "", "", BOTH),
    (LLAMA, ' {"name": 5} or ' + G, "", ' {"name": 5} or ' + G, []),
    (MISTRAL, f'[TOOL_CALLS] [{F}, {G[:-1]}, "id": "123456789"}}]', "", "", BOTH),
]


def split(format, pieces):
    parser, events = ToolCallParser(pb.AnswerFormat(tools=["f", "g"], **format), "key"), []
    for index, piece in enumerate(pieces, 1):
        parser.push(piece, index == len(pieces), event := pb.Event())
        events.append(Event.of(event, event))
    return Completion.of(events).choices[0], events


@pytest.mark.parametrize(("format", "text", "reasoning", "content", "calls"), CASES)
def test_output_splits_into_reasoning_content_and_calls(format, text, reasoning, content, calls):
    for pieces in ([text], [*text, ""]):
        choice, _ = split(format, pieces)
        assert (choice.reasoning, choice.text) == (reasoning, content)
        assert [(call.name, call.arguments) for call in choice.tool_calls] == calls
        assert len({call.id for call in choice.tool_calls}) == len(calls)


def test_arguments_stream_as_they_come():
    _, events = split(QWEN, [*f"<tool_call>{F}"])
    assert [call.arguments for event in events for call in event.tool_calls] == [*ARGUMENTS]


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", F, G, *' \n{}[]",;\\a<']
WORDS += ["f[ARGS]", TAGS, "<tool_call><function=f>", "<parameter=a>", "</parameter>"]


@given(
    st.sampled_from([QWEN, LLAMA, MISTRAL, ARGS, XML]),
    st.lists(st.sampled_from(WORDS), min_size=1),
    st.randoms(),
)
def test_parsing_does_not_depend_on_chunk_boundaries(format, words, rng):
    text, format = "".join(words), format | {"thinking": True}
    cuts = [0, *sorted(rng.choices(range(len(text)), k=8)), len(text)]
    assert split(format, [text[a:b] for a, b in pairwise(cuts)])[0] == split(format, [text])[0]
