"""`thinking.budget_tokens`, with a model whose prompt ends in <think>."""

import anthropic
import pytest

from kvbaton.gateway.serving.reasoning_budget import events_within
from kvbaton.protos.v1.router_pb2 import Event
from tests.support.mesh import Mesh, wait_until
from tests.support.tiny import TEMPLATE

HI = [{"role": "user", "content": "Hi " * 20}]
LETTERS = {"temperature": 0, "logit_bias": dict.fromkeys(b"abcdefgh", 100)}


def test_the_reasoning_ends_at_the_budget_and_the_answer_follows_from_it(tiny, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE + "<think>")
    with (
        Mesh(tiny(), "--chat-template", template, "--remote-prefill", "always", "--kv-blocks", 512) as mesh,
        anthropic.Anthropic(base_url=f"http://{mesh.http}", api_key="none", max_retries=0) as client,
    ):

        def request(budget, max_tokens=40):
            thinking = {"type": "enabled", "budget_tokens": budget}
            return {
                "model": "tiny",
                "messages": HI,
                "max_tokens": max_tokens,
                "thinking": thinking,
                "extra_body": LETTERS,
            }

        def texts(message):
            return [block.thinking if block.type == "thinking" else block.text for block in message.content]

        first = client.messages.create(**request(12))
        (unlimited,) = texts(client.messages.create(**request(40)))
        prompt = mesh.client.tokenize(HI) + list(f"{unlimited[:12]}</think>".encode())
        expected = [unlimited[:12], mesh.client.generate(prompt, max_tokens=20, **LETTERS).text]
        with client.messages.stream(**request(12)) as stream:
            streamed = stream.get_final_message()
        assert (len(unlimited), texts(first), texts(streamed)) == (40, expected, expected)
        prompt_tokens = len(mesh.client.tokenize(HI))
        assert (first.usage.input_tokens, first.usage.output_tokens) == (prompt_tokens, 40)
        assert 0 < streamed.usage.cache_read_input_tokens < prompt_tokens

        no_room = client.messages.create(**request(39))
        assert (texts(no_room), no_room.stop_reason) == ([unlimited[:39]], "max_tokens")
        (line,) = wait_until(
            lambda: [x for x in mesh.output.splitlines() if f"id={first.id}" in x], "its line"
        )
        assert (f"prompt_tokens={prompt_tokens} " in line, "lost=" in line) == (True, False)
        mesh.assert_clean()


class Scripted:
    """A client and its request. A token is a character, and an event has `size` of them."""

    def __init__(self, before, reasoning, after, size):
        self._text, self._reasoning = before + reasoning + after, slice(len(before), len(before + reasoning))
        self._size, self.tokens, self.continued_from = size, [], None

    async def raw_events(self, _):
        shown = [
            "" if i not in range(len(self._text))[self._reasoning] else c for i, c in enumerate(self._text)
        ]
        for start in range(0, 0 if self.continued_from else len(self._text), self._size):
            self.tokens += map(ord, self._text[start : start + self._size])
            yield Event(reasoning="".join(shown[start : start + self._size]))

    async def tokenize(self, text, add_special_tokens):
        return list(map(ord, text))

    async def detokenize(self, tokens):
        return "".join(map(chr, tokens))

    def continue_from(self, tokens):
        self.continued_from = "".join(map(chr, tokens))


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize(
    ("output", "budget", "reasoning", "continued_from"),
    [
        (("<think>\n", "One two three", "</think>Yes"), 13, "One t", "<think>\nOne t</think>"),
        (("", "One two three", "</think>Yes"), 9, "One two t", "One two t</think>"),
        (("<think>", "One", ""), 0, "", "<think></think>"),
        (("<think>", "One", "</think>A long answer"), 20, "One", None),
        (("A long answer", "", ""), 8, "", None),
        (("", "One", "<tool_call>A long call"), 6, "One", None),
        (("", "One", "<tool_call>A long call"), 18, "One", None),
    ],
)
async def test_the_cut_is_the_same_however_events_are_merged(output, budget, reasoning, continued_from, size):
    scripted = Scripted(*output, size)
    found = "".join([event.reasoning async for event in events_within(budget, scripted, scripted)])
    assert (found, scripted.continued_from) == (reasoning, continued_from)
