"""What a caller wrote in a chat is in the prompt, or the chat is refused."""

import pytest

from kvbaton import KvbatonError
from kvbaton.router.text.chat_template import ChatTemplate


def loop(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}"


def only_if(condition, body="[{{ m.role }}:{{ m.content }}]"):
    return "{% if " + condition + " %}" + body + "{% endif %}"


def chat(text):
    """Each word is a message, with the role that its first letter stands for."""
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[word[0]], "content": word} for word in text.split()]


def render(source, messages, tools=(), parser="auto"):
    return ChatTemplate(source, {}, parser=parser).render(messages, list(tools), {})


ALL = loop(only_if("true"))
FIRST_SYSTEM = loop(only_if("loop.first or m.role != 'system'"))
LAST_SYSTEM = loop(
    only_if("m.role != 'system'"),
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}",
)
NO_SYSTEM = loop(only_if("m.role != 'system'"))
TOOL = {"type": "function", "function": {"name": "look_up"}}


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (ALL, "s1 s2 u1 s3", "[system:s1][system:s2][user:u1][system:s3]"),
        (FIRST_SYSTEM, "s1 d2 u1", "[system:s1\n\nd2][user:u1]"),
        (FIRST_SYSTEM, "s1 u1 a1 s2 u2", "[system:s1][user:u1][assistant:a1][user:s2\n\nu2]"),
        (FIRST_SYSTEM, "s u s", "[system:s][user:u\n\ns]"),  # its text is in the prompt by chance
        (LAST_SYSTEM, "s1 s2 u1 a1 d3", "s1\n\ns2[user:u1][assistant:a1][user:d3]"),
        (NO_SYSTEM, "s1 u1", "[user:s1\n\nu1]"),
        (loop(only_if("m.role != 'developer'")), "d1 u1", "[system:d1][user:u1]"),
        (loop(only_if("loop.first or m.role != loop.previtem.role")), "u1 u2", "[user:u1\n\nu2]"),
        (loop("{% for part in m.content %}{{ part.text }};{% endfor %}"), "s1 u1", "s1;u1;"),
        (loop("{{ m.content | trim | upper | tojson }}"), "s1 u1 s2", '"S1""U1""S2"'),
    ],
)
def test_every_message_is_in_the_prompt(source, messages, expected):
    assert render(source, chat(messages)) == expected


@pytest.mark.parametrize("source", [LAST_SYSTEM, NO_SYSTEM])
@pytest.mark.parametrize("messages", ["u1", "s1 u1 s2", "u1 s2"])
def test_tools_that_are_written_as_text_are_kept(source, messages):
    prompt = render(source, chat(messages), [TOOL])
    assert [prompt.count(word) for word in ["look_up", *messages.split()]] == [1] * (
        1 + len(messages.split())
    )


def test_tools_that_a_template_shows_only_at_times_are_kept():
    source = "{% if messages[0].role == 'user' %}{{ tools }}{% endif %}" + ALL
    assert render(source, chat("s1 u1 a1 u2"), [TOOL], "hermes").count("look_up") == 1


CALLS = [{"id": f"{i:09}", "function": {"name": f"f{i}", "arguments": {"x": i}}} for i in (1, 2)]
ROUND = [*chat("u1"), {"role": "assistant", "content": "a1", "tool_calls": CALLS}]
ROUND += [{"role": "tool", "content": f"t{i}", "tool_call_id": f"{i:09}"} for i in (1, 2)]


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
@pytest.mark.parametrize(
    "calls",
    [
        "{{ m.tool_calls }}",
        "{{ m.content }}{{ m.tool_calls[0] }}",
        "{{ raise_exception('One call') if m.tool_calls[1] }}{{ m.content }}{{ m.tool_calls }}",
        "{{ raise_exception('One call') if m.tool_calls[1] }}{{ m.tool_calls }}",
        "{{ m.content or m.tool_calls }}",
    ],
)
def test_calls_and_the_text_beside_them_are_kept(parser, calls):
    source = loop("{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}", "{{ tools }}")
    prompt = render(source, ROUND, [TOOL], parser)
    assert [prompt.count(word) for word in ("a1", "f1", "f2", "t1", "t2")] == [1] * 5
    assert prompt.index("a1") < prompt.index("f1") < prompt.index("t1")


def test_a_result_that_follows_no_call_is_kept():
    source = loop(only_if("m.role != 'tool' or loop.previtem.tool_calls"))
    assert "<tool_response>\nt1\n" in render(source, chat("u1 t1"))


STRIPS_REASONING = loop("{{ m.content.split('</think>')[-1] }}")


def test_earlier_reasoning_may_be_left_out():
    answer = {"role": "assistant", "content": "<think>Hm</think>a1", "reasoning_content": "So"}
    assert render(STRIPS_REASONING, [*chat("u1"), answer, *chat("u2")]) == "u1a1u2"


@pytest.mark.parametrize(
    ("source", "messages", "role"),
    [
        (loop(only_if("m.role != 'assistant'")), "u1 a1 u2", "assistant"),
        ("{{ messages[-1].content }}", "u1 a1 u2", "user"),
        (STRIPS_REASONING, "u1</think>u2", "user"),
    ],
)
def test_a_chat_that_cannot_be_shown_whole_is_refused(source, messages, role):
    with pytest.raises(KvbatonError, match=f"leaves out the text of a message with the role {role}"):
        render(source, chat(messages))


def test_a_continued_message_loses_nothing_either():
    template = ChatTemplate(NO_SYSTEM, {})
    assert template.render_open_ended(chat("s1 u1 a1"), [], {}) == "[user:s1\n\nu1][assistant:a1"
    with pytest.raises(KvbatonError, match="has tool calls"):
        template.render_open_ended(ROUND[:2], [], {})


# As Mistral's templates do, it drops the text beside calls, and takes one answer for each question.
ONLY_CALLS = loop(
    "{% if m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}{{ c.function.name }}#{{ c.id }}"
    "[ARGS]{{ c.function.arguments.x }}{% endfor %};"
    "{% elif m.role == 'tool' %}[{{ m.tool_call_id }}:{{ m.content }}]"
    "{% else %}{{ m.content }};{% endif %}",
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Alternate') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}",
)


def test_calls_keep_their_ids_and_results_beside_a_text_as_the_chat_grows():
    first = "u1;a1[TOOL_CALLS]f1#000000001[ARGS]1f2#000000002[ARGS]2;[000000001:t1][000000002:t2]"
    assert render(ONLY_CALLS, ROUND) == first
    assert render(ONLY_CALLS, [*ROUND, *chat("a2"), *ROUND]) == f"{first}a2;{first}"


SYSTEM_LAST = loop(
    "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    + only_if("m.role != 'system'", "{{ m.content }};")
)


def test_a_system_text_that_goes_with_the_last_question_stays_there_during_the_answer():
    assert render(SYSTEM_LAST, chat("s1 u1 a1 u2")) == "u1;a1;s1\n\nu2;"
    assert render(SYSTEM_LAST, chat("s1 u1 a1 u2 a2")) == "u1;a1;s1\n\nu2;a2;"


@pytest.mark.parametrize(
    ("source", "parser"),
    [
        (ONLY_CALLS, "auto"),
        (loop("{{ m.tool_calls or m.content }}"), "llama3_json"),
        (loop(only_if("m.role != 'tool' or messages[1].tool_calls")), "auto"),
    ],
)
def test_what_a_template_always_drops_needs_no_search_for_a_repair(source, parser, monkeypatch):
    template, renders = ChatTemplate(source, {}, parser=parser), []
    real = template._render
    monkeypatch.setattr(template, "_render", lambda *given: renders.append(1) or real(*given))
    prompt = template.render(ROUND, [], {})
    assert ([prompt.count(word) for word in ("a1", "f1", "t1")], len(renders)) == ([1, 1, 1], 2)


def test_documents_are_in_the_prompt_or_refused():
    documents = {"documents": [{"text": "d1"}]}
    uses_them = ChatTemplate(loop("{{ m.content }}", "{{ documents | map(attribute='text') | first }}"), {})
    assert uses_them.render(chat("u1"), [], documents) == "d1u1"
    for source in (ALL, ALL + "{{ documents if tools }}"):
        with pytest.raises(KvbatonError, match="leaves out documents") as caught:
            ChatTemplate(source, {}).render(chat("u1"), [], documents)
        assert caught.value.param == "documents"
