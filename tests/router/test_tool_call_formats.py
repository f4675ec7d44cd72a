"""Each tool call format, from the chat template through the grammar to the events, without a model."""

import json
import random
import shutil
import time

import pytest
from tokenizers import Tokenizer as HfTokenizer

from kvbaton.client.messages import Completion, Event
from kvbaton.client.requests import generate_request
from kvbaton.common.grammars import next_mask
from kvbaton.common.model_files import ModelFiles
from kvbaton.protos.v1.worker_pb2 import SampledToken
from kvbaton.router.requests.request import RouterRequest
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.requests.validation import validate
from kvbaton.router.text.input_processor import process_input
from kvbaton.router.text.tokenizer import Tokenizer
from tests.support.tiny import EOS

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"x": {"enum": [1, "é"]}}, "required": ["x"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def tokenizer_with(tiny, tmp_path, template):
    folder = shutil.copytree(tiny(vocab_size=264), tmp_path / "model")
    hf_tokenizer = HfTokenizer.from_file(str(folder / "tokenizer.json"))
    hf_tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    hf_tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    hf_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer.open(ModelFiles.open(str(folder)), 8192)


async def generate_choice(tokenizer, tokens_for, **options):
    prompt, sampling, format = process_input(generate_request(HI, options), tokenizer)
    sampling = validate(prompt, sampling, vocabulary=264, max_model_len=8192, eos=[EOS])
    request = RouterRequest(
        "", "id", prompt, sampling, format, "", tokenizer, RequestTimes(time.monotonic, 0)
    )
    tokens = tokens_for(sampling.grammar)
    while request.add_token(SampledToken(id=next(tokens))):
        pass
    return Completion.of([Event.of(event, event) async for event in request.events([])]).choices[0]


@pytest.mark.parametrize(
    ("template", "start"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "f", "arguments": {"x": '),
        ("[TOOL_CALLS]", '[TOOL_CALLS][{"name": "f", "arguments": {"x": '),
        ('{"name": "f", "parameters": {}}', '{"name": "f", "parameters": {"x": '),
    ],
)
async def test_the_grammar_allows_only_calls_in_the_templates_format(tiny, tmp_path, template, start):
    tokenizer, rng, counts = tokenizer_with(tiny, tmp_path, template), random.Random(0), set()

    def random_allowed_tokens(grammar):
        matcher = tokenizer.grammars.matcher(grammar)
        while True:
            mask = int.from_bytes(next_mask(matcher), "little")
            matcher.consume_token(
                token := rng.choice([t for t in range(264) if mask >> t & 1 and t != EOS + 1])
            )
            yield token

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
