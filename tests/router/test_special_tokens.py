"""Special tokens in stop strings, in an echo and at a grammar's end, without a model."""

import pytest

from kvbaton import Token
from kvbaton.gateway.protocol.text_offsets import PromptOffsets
from kvbaton.protos.v1.router_pb2 import Event
from kvbaton.protos.v1.types_pb2 import FINISH_REASON_STOP, Sampling
from kvbaton.protos.v1.worker_pb2 import SampledToken
from kvbaton.router.text.output_processor import OutputProcessor
from tests.router.test_tool_call_formats import tokenizer_with
from tests.support.tiny import BOS, END_OF_TURN, EOS


@pytest.mark.parametrize(
    ("output", "options", "text", "stop_string"),
    [
        ("a<eot>b", {"stop": ["<eot>"]}, "a", "<eot>"),
        ("a\n<s>user", {"stop": ["\n<s>us"]}, "a", "\n<s>us"),
        ("a<eot><s>b", {"stop": ["<eot><s>"]}, "a", "<eot><s>"),
        ("a<s>b<s>c", {"stop": ["<s>c"]}, "ab", "<s>c"),
        ("a<s>", {"stop": ["<s>c"]}, "a", ""),
        ("a<eot>b", {"stop": ["eot", "<", "<eot>c"]}, "ab", ""),
        ("a<eot>b", {"stop": ["ab"]}, "", "ab"),
        ("a\n", {"stop": ["\n</s>"]}, "a", "\n</s>"),
        ("a\n", {"stop": ["\n</s>"], "skip_special_tokens": False}, "a", "\n</s>"),
        ("a<s>b<s>c", {"stop": ["<s>c"], "skip_special_tokens": False}, "a<s>b", "<s>c"),
        ("a<eot>b", {"stop": ["<eot>"], "include_stop_str_in_output": True}, "a<eot>", "<eot>"),
        ("a<eot>b<eot>c", {"stop": ["<eot>"], "min_tokens": 2}, "ab", "<eot>"),
        ([*b"a<eot>b"], {"stop": ["<eot>"]}, "a", "<eot>"),
    ],
)
def test_a_stop_string_may_have_a_special_token(tiny, tmp_path, output, options, text, stop_string):
    tokenizer, event = tokenizer_with(tiny, tmp_path, ""), Event()
    sampling = Sampling(max_tokens=99, stop_token_ids=[EOS], **options)
    processor = OutputProcessor(tokenizer, [BOS], sampling, tokenizer.stop_strings(sampling.stop), None, "")
    tokens = iter([*(tokenizer.encode_text(output) if isinstance(output, str) else output), EOS])
    while not event.finish_reason:
        processor.add(SampledToken(id=next(tokens)), event)
    assert (event.text, event.stop_string, event.finish_reason) == (text, stop_string, FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("text", "tokens", "offsets"),
    [
        ("Hi you", "<s>| Hi| you", [0, 0, 2]),
        ("<s>Hi", "<s>| Hi", [0, 3]),
        (" <s>a", "<s>| |<s>|a", [0, 0, 1, 4]),
        ("1 2", "<s>| |1| |2", [0, 0, 0, 1, 2]),
        ("<u>\n\nHi<e> \n<u>", "<u>| Hi|<e>|<u>", [0, 5, 7, 12]),
        ("ae\N{COMBINING ACUTE ACCENT} b c", "a|é| b| c", [0, 1, 3, 5]),
    ],
)
def test_a_prompts_tokens_are_found_in_its_text(text, tokens, offsets):
    tokens = [Token(0, token.encode(), None, (), token.startswith("<")) for token in tokens.split("|")]
    assert list(map(PromptOffsets(text).of_next, tokens)) == offsets


def allowed_after(grammars, tokens):
    mask = int.from_bytes(grammars.advance({0: tokens}, {})[0][0], "little")
    return {token for token in range(mask.bit_length()) if mask >> token & 1}


def test_a_requests_stop_tokens_may_end_its_grammar_but_not_cut_it_short(tiny, tmp_path):
    grammars, ends = tokenizer_with(tiny, tmp_path, "").grammars, {BOS, EOS, END_OF_TURN}
    grammars.begin("start: /abc?/", stop_ids=[BOS])
    assert allowed_after(grammars, [*b"a"]) == {*b"b"}
    assert allowed_after(grammars, [*b"b"]) == ends | {*b"c"}
    assert allowed_after(grammars, [EOS]) == ends | {*b"c"}  # as with ignore_eos
    assert allowed_after(grammars, [*b"c"]) == allowed_after(grammars, [EOS]) == ends
