"""Small chat templates that have the habits of gpt-oss's, Gemma 4's and Kimi's."""

# It takes one call in a message, has its reasoning in `thinking`, and refuses that beside a text.
HARMONY = (
    "{% for t in tools or [] %}{{ t.function.name }}"
    "{% for p in t.function.parameters.properties.values() if p.default %}{{ '=' + p.default }}{% endfor %}"
    "{% endfor %}{% for m in messages %}"
    "{% if m.tool_calls %}{{ raise_exception('Not both') if m.content and m.thinking }}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant<|channel|>commentary to=functions.{{ f.name }}"
    " <|constrain|>json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# It writes a message's text after the results of its calls.
GEMMA4 = (
    "{{ tools }}{% for m in messages if m.role != 'tool' %}"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{x:{{ c.function.arguments.x }}}"
    "<tool_call|>{% endfor %}{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "({{ r.content }}){% endfor %}{% endfor %}{{ m.content }}{% endfor %}"
)
# It shows a call's id and not its name, and changes lists.
KIMI = (
    "{{ tools }}{% set queue = [] %}{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'tool' %}({{ m.tool_call_id }}={{ queue.pop(0) }}){% endif %}"
    "{{ '<|tool_calls_section_begin|>' if m.tool_calls }}{% for c in m.tool_calls %}"
    "{{ queue.append(c.id) or c.id }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{{ messages.pop() and '' }}"
)
HARMONY_TOKENS = [
    f"<|{name}|>" for name in ["start", "end", "channel", "message", "constrain", "call", "return"]
]
