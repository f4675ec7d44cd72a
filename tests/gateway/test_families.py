"""Each family's reasoning and calls on the three APIs, with each answer sent back as history."""

import json
from typing import NamedTuple

import anthropic
import jinja2
import openai
import pytest

from tests.router.test_family_formats import ANALYSIS, DSML, FAMILIES, FINAL, K2, MARK, NEXT, TO_F, V31, Q
from tests.router.test_tool_call_formats import model_with
from tests.support.scripted import ScriptedServer
from tests.support.talk import HARMONY
from tests.support.three_apis import APIS, Answer

pytestmark = pytest.mark.slow
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS, F, G = {"f": SCHEMA, "g": {"type": "object"}}, ("f", {"a": 'é "1"\n', "n": 2}), ("g", {})
NAME, JSON, VALUE = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ v }}"


class Talk(NamedTuple):
    """The parts of a family's template."""

    calls: str
    tags: tuple[str, str] = ("<think>", "</think>")
    switch: str = "enable_thinking"  # it is true if the model is to reason

    def turn(self):
        start, end = self.tags
        calls = f"{{% if m.tool_calls %}}{self.calls}{{% endif %}}"
        return f"{start}{{{{ m.reasoning_content }}}}{end}{{{{ m.content }}}}{calls}"

    def template(self):
        start, end = self.tags
        return (
            "{{ tools }}{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
            f"{self.turn()}{{% else %}}{{{{ m.content }}}}{{% endif %}}</s>{{% endfor %}}"
            f"assistant:{start}{{{{ '' if {self.switch} else '{end}' }}}}"
        )

    def written(self, answer, number):
        """What the model writes after the prompt's start tag. `number` counts the earlier calls."""
        calls = [
            {"id": f"functions.{name}:{index}", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(answer.calls, number)
        ]
        environment = jinja2.Environment()
        environment.filters["tojson"] = as_json
        message = {"reasoning_content": answer.reasoning, "content": answer.text, "tool_calls": calls}
        return environment.from_string(self.turn()).render(m=message).removeprefix(self.tags[0])

    def constrained(self, answer, number):
        return self.written(answer, number).removeprefix(self.tags[1])


class HarmonyTalk:
    def template(self):
        return HARMONY

    def written(self, answer, number):
        text = f"<|channel|>commentary<|message|>{answer.text}<|end|>{NEXT}" * bool(answer.text)
        rest = text + self.constrained(answer, number) if answer.calls else FINAL + answer.text
        return f"{ANALYSIS}{answer.reasoning}<|end|>{NEXT}{rest}"

    def constrained(self, answer, number):
        return f"{TO_F}{as_json(answer.calls[0][1])}<|call|>" if answer.calls else answer.text


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def each_call(form):
    return f"{{% for c in m.tool_calls %}}{form}{{% endfor %}}"


def each_argument(form):
    return f"{{% for k, v in c.function.arguments.items() %}}{form}{{% endfor %}}"


def glm(newline):
    tags = each_argument(f"<arg_key>{{{{ k }}}}</arg_key>{newline}<arg_value>{VALUE}</arg_value>{newline}")
    return Talk(
        each_call(f"<tool_call>{NAME}{newline}{tags}</tool_call>{{{{ '{newline}' * loop.revindex0 }}}}")
    )


def invoke(block, tag, mark="", newline="\n"):
    call = f'<{mark}invoke name="{NAME}">{newline}{each_argument(tag + newline)}</{mark}invoke>\n'
    return f"<{block}>\n{each_call(call)}</{block}>"


GEMMA_VALUE = f"{{{{ ',' * loop.index0 ~ k }}}}:{{{{ '{Q}' ~ v ~ '{Q}' if v is string else v }}}}"
DSML_TAG = (
    f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | lower }}}}">{VALUE}</{DSML}parameter>'
)
TALKS = {
    "harmony": HarmonyTalk(),
    "gemma4": Talk(
        each_call(f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{each_argument(GEMMA_VALUE)}}}<tool_call|>"),
        ("<|channel>thought\n", "<channel|>"),
    ),
    "glm45": glm("\n"),
    "glm47": glm(""),
    "deepseek_v31": Talk(
        V31[0] + each_call(V31[1] + NAME + V31[2] + JSON + V31[3]) + V31[4], switch="thinking"
    ),
    "deepseek_v32": Talk(invoke(f"{DSML}function_calls", DSML_TAG, DSML), switch="thinking"),
    "kimi_k2": Talk(
        K2[0] + each_call(K2[1] + "{{ c.id }}" + K2[2] + JSON + K2[3]) + K2[4], switch="thinking"
    ),
    "minimax_m2": Talk(invoke("minimax:tool_call", f'<parameter name="{{{{ k }}}}">{VALUE}</parameter>')),
    "minimax_m3": Talk(
        invoke("tool_call", "<{{ k }}>{{ v }}</{{ k }}>", newline="").replace("<", f"{MARK}<"),
        ("<mm:think>", "</mm:think>"),
        "thinking_mode == 'enabled'",
    ),
}


@pytest.mark.parametrize("name", TALKS)
def test_a_round_of_tool_use(tiny, tmp_path, name):
    talk = TALKS[name]
    with (
        ScriptedServer(model_with(tiny, tmp_path, talk.template(), FAMILIES[name].tokens)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as openais,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as anthropics,
    ):
        for api in APIS:
            for stream in (False, True):
                print(api.__name__, "streamed" if stream else "whole")
                converse(server, talk, api((openais, anthropics), stream))


def converse(server, talk, chat):
    """Each prompt must have the earlier answers as the model wrote them, and then their results."""
    several = [F] if isinstance(talk, HarmonyTalk) else [F, G]  # gpt-oss waits for each call's result
    earlier, number = [], 0
    chat.say("Hi")
    for answer, options in [
        (Answer("Hm.", "So.", several), {}),
        (Answer("Again.", "", [F]), {}),
        (Answer("", "", [F]), {"forced": "f"}),
        (Answer("", '{"n": 1}', []), {"thinking": False, "schema": SCHEMA, "tools": {}}),
        (Answer("Enough.", "Done.", []), {}),
    ]:
        written = (talk.written if answer.reasoning else talk.constrained)(answer, number)
        server.script = server.tokenizer.encode_text(written)
        assert chat.answer(**{"tools": TOOLS, "thinking": True} | options) == answer
        rest = server.prompt
        for text in earlier:
            _, found, rest = rest.partition(text)
            assert found, server.prompt
        results = [f"result {number + index}" for index in range(len(answer.calls))]
        chat.add_results(results) if results else chat.say("And?")
        earlier, number = [*earlier, written, *results], number + len(results)
