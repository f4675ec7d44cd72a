"""Seeded generators of schemas, regular expressions, grammars and chat bodies. Most are nearly valid."""

import json

from tests.support.costly import chained_schema

NUMBERS = [0, 0, 1, 1, 2, 3, 7, 100, -1, 0.5, 10**4, 2**31, 2**64, 1e308, -1e308, 1e-300]
WORDS = ["a", "b", "name", "", "é\0", "<eot>", "<tool_call>", '"', "\\", "{{ 7 * 7 }}", "#", "😀", "%", "\n"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
FORMATS = ["date-time", "email", "uuid", "ipv6", "duration", "hostname", "unheard-of"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength", "maxLength"]
BOUNDS += ["minItems", "maxItems", "minProperties", "maxProperties"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/no", "", "#/$defs", "#/%"]


def some(rng, make, most=3):
    return [make() for _ in range(rng.randint(0, most))]


def text(rng):
    return "".join(some(rng, lambda: rng.choice(WORDS), 4)) * rng.choice([1] * 40 + [40])


def value(rng, depth=2):
    kinds = [lambda: rng.choice(NUMBERS), lambda: text(rng), lambda: rng.choice([None, True, False])]
    if depth:
        kinds.append(lambda: some(rng, lambda: value(rng, depth - 1)))
        kinds.append(lambda: dict(some(rng, lambda: (rng.choice(WORDS), value(rng, depth - 1)))))
    return rng.choice(kinds)()


def damaged(rng, source):
    if rng.random() < 0.9:
        return source
    at = rng.randint(0, len(source))
    return source[:at] + rng.choice([*'()[]{}|*\\/"~&:%', ""]) + source[at + rng.randint(0, 2) :]


def regex(rng, depth=3):
    if not depth or rng.random() < 0.25:
        return rng.choice(["a", "ab", ".", r"\d", r"\w", r"\p{L}", "[^a]", "[a-c]", "é", "", "^", "$", r"\b"])
    one, other = regex(rng, depth - 1), regex(rng, depth - 1)
    count = rng.choice([0, 1, 2, 3, 5, 9, 30, 200])
    forms = [f"{one}{other}", f"({one}|{other})", f"({one}){rng.choice('*+?')}", f"(?i:{one})"]
    return rng.choice([*forms, f"({one}){{{count}}}", f"({one}){{0,{count}}}"])


def schema(rng, depth=3):
    def child():
        return schema(rng, depth - 1) if depth else rng.choice([{}, True, {"type": rng.choice(TYPES)}])

    def children():
        return {name: child() for name in rng.sample(WORDS[:5], rng.randint(0, 3))}

    keywords = [
        lambda: {"type": rng.choice([*TYPES, rng.sample(TYPES, 2)])},
        lambda: {"type": "object", "properties": children(), "required": rng.sample(WORDS[:4], 1)},
        lambda: {"type": "array", "items": child()},
        lambda: {rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): some(rng, child)},
        lambda: {rng.choice(["additionalProperties", "additionalProperties", "not", "if"]): child()},
        lambda: {rng.choice(BOUNDS): rng.choice(NUMBERS)},
        lambda: {"$defs": children(), "$ref": rng.choice(REFERENCES)},
        lambda: {"patternProperties": {regex(rng, 1): child()}},
        lambda: {"pattern": damaged(rng, regex(rng))},
        lambda: {"format": rng.choice(FORMATS)},
        lambda: rng.choice([{"enum": some(rng, lambda: value(rng))}, {"const": value(rng)}]),
    ]
    made = {}
    for keyword in rng.choices(keywords, [3, 3, 2, 2, 1, 2, 1, 0.3, 1, 0.5, 1], k=rng.randint(1, 2)):
        made |= keyword()
    if rng.random() < 0.02:
        made[rng.choice([*made, "x-guidance", "$id", "$schema"])] = value(rng)
    return made


def deep_schema(rng):
    if rng.random() < 0.5:
        return chained_schema(rng.choice([30, 300, 1500]))
    made = {"type": "null"}
    for _ in range(rng.choice([10, 40, 90])):
        made = rng.choice([{"items": made}, {"anyOf": [made, {"type": "string"}]}, {"allOf": [made]}])
    return made


def grammar(rng):
    def expression(depth):
        if not depth or rng.random() < 0.25:
            atoms = ["start", "x", "y", "T", json.dumps(text(rng)), f"/{regex(rng, 2)}/", '"a"', '"b"']
            return rng.choice(
                atoms * 3 + ["<eot>", "<[1-9]>", "<[999]>", f"%json {json.dumps(schema(rng, 1))}"]
            )
        one, other = expression(depth - 1), expression(depth - 1)
        repeat = rng.choice(["*", "+", "?", "{3}", "{0,40}"])
        return rng.choice([f"{one} {other}", f"({one} | {other})", f"({one}){repeat}"])

    attribute = rng.choice([""] * 9 + ["[lazy]", "[max_tokens=1]", '[stop="a"]', "[capture]"])
    depth = rng.choice([0] * 200 + [25, 2000])
    lines = [f"start: {'(' * depth}{expression(2)}{')' * depth}", f"x: {expression(2)}"]
    lines += [f"y{attribute}: /{regex(rng, 1)}/", f"T: /{regex(rng)}/"]
    lines += rng.choice(
        [[]] * 9 + [["%ignore /a*/"], ["%import common.INT"], ['%llguidance {"no_forcing": true}']]
    )
    return damaged(rng, "\n".join(lines))


def chat(rng):
    def message():
        role = rng.choice(["user", "user", "assistant", "system", "developer", "tool"])
        parts = some(rng, lambda: {"type": "text", "text": text(rng)})
        made = {"role": role, "content": rng.choice([text(rng)] * 4 + [parts, None])}
        if role == "assistant" and rng.random() < 0.5:
            function = {"name": rng.choice(WORDS), "arguments": damaged(rng, json.dumps(value(rng)))}
            made["tool_calls"] = [{"id": text(rng), "type": "function", "function": function}]
        if rng.random() < 0.03:
            made[rng.choice([*made, "name", "tool_call_id", "reasoning_content"])] = value(rng)
        return made

    def tool():
        function = {"name": rng.choice(["f", "g", "h", text(rng)]), "parameters": schema(rng, 2)}
        return {"type": "function", "function": function | {"strict": rng.random() < 0.5}}

    body = {"messages": [*some(rng, message), {"role": "user", "content": text(rng)}]}
    extras = [
        lambda: {"tools": some(rng, tool), "tool_choice": rng.choice(["auto", "required", "none", tool()])},
        lambda: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema(rng, 2)}}},
        lambda: {"chat_template_kwargs": {rng.choice(["messages", "tools", "self", "a"]): value(rng)}},
        lambda: {"guided_choice": some(rng, lambda: text(rng))},
        lambda: {"stop": some(rng, lambda: text(rng))},
        lambda: {"logprobs": True, "top_logprobs": rng.choice([0, 2, 20])},
        lambda: {rng.choice(["n", "priority", "seed"]): rng.choice([2, 3, -1, 2**31, 2**64])},
        lambda: {"stream": True},
    ]
    for extra in rng.sample(extras, rng.randint(0, 3)):
        body |= extra()
    return body


def case(rng):
    """An HTTP route and its body. A grammar has no route, since only gRPC takes one."""
    kind = rng.choices(["schema", "deep schema", "regex", "grammar", "chat"], [30, 0.3, 15, 20, 35])[0]
    if kind == "grammar":
        return None, {"grammar": grammar(rng)}
    if kind == "chat":
        return "chat/completions", chat(rng)
    if kind == "regex":
        return "completions", {"prompt": "a", "guided_regex": damaged(rng, regex(rng, 4))}
    return "completions", {
        "prompt": "a",
        "guided_json": schema(rng) if kind == "schema" else deep_schema(rng),
    }
