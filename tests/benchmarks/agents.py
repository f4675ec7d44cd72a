"""`python -m tests.benchmarks.agents MODEL [FLAG...]` runs simple agent tasks, each with one tool.

A task is done if the model calls the tool, and then ends with a plain answer that has the tool's result.
"""

import sys

from tests.support.mesh import Mesh

# A question, the tool's name and description, its one parameter, its result, and a word of that result.
TASKS = [
    ("What is the weather in Paris?", "get_weather", "Gets a city's weather.", "city", "Sunny, 21 C", "21"),
    ("What time is it in Tokyo?", "get_time", "Gets the time in a city.", "city", "14:05", "05"),
    ("How much is an AAPL share?", "stock_price", "Gets a stock's price.", "symbol", '{"usd": 187.5}', "187"),
    (
        "Where is my order A123?",
        "track_order",
        "Tracks an order.",
        "order_id",
        "In transit in Leeds",
        "Leeds",
    ),
    ("What is 1234 * 17?", "calculate", "Evaluates an expression.", "expression", "20978", "978"),
    ("Find Ann's phone number.", "find_contact", "Looks up a contact.", "name", "555-0142", "0142"),
    (
        "Is flight BA117 on time?",
        "flight_status",
        "Gets a flight's status.",
        "flight",
        "40 minutes late",
        "40",
    ),
    (
        "How many lamps are in stock?",
        "check_stock",
        "Counts an item in stock.",
        "item",
        '{"count": 63}',
        "63",
    ),
    ("What does notes.txt say?", "read_file", "Reads a file.", "path", "Buy oat milk.", "oat"),
    ("What is the balance of account 77?", "get_balance", "Gets a balance.", "account", "312 EUR", "312"),
]
GREETINGS = ["Hello, how are you?", "Hi!", "Good morning.", "Thanks, bye!"]
MAX_TURNS = 4


def tool_of(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def run_agent(mesh, question, tool, result):
    """The number of calls, and the final answer if there is one."""
    messages = [{"role": "user", "content": question}]
    for calls in range(MAX_TURNS):
        request = {"model": "tiny", "messages": messages, "tools": [tool], "temperature": 0, "max_tokens": 80}
        message = mesh.openai.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            return calls, message.content
        messages += [
            message,
            *({"role": "tool", "tool_call_id": c.id, "content": result} for c in message.tool_calls),
        ]
    return MAX_TURNS, ""


def measure(mesh):
    done = greeted = 0
    for question, *tool, result, word in TASKS:
        calls, answer = run_agent(mesh, question, tool_of(*tool), result)
        done += calls > 0 and word in answer and not set(answer) & set("<{")
        print(f"{question} {calls} calls: {answer!r}", flush=True)
    for greeting, (_, *tool, result, _) in zip(GREETINGS, TASKS, strict=False):
        calls, answer = run_agent(mesh, greeting, tool_of(*tool), result)
        greeted += not calls and not set(answer) & set("<{")
        print(f"{greeting} {calls} calls: {answer!r}", flush=True)
    return f"{done} of {len(TASKS)} tasks done; {greeted} of {len(GREETINGS)} greetings without a call"


if __name__ == "__main__":
    with Mesh(*sys.argv[1:], "--kv-blocks", 256, start_timeout=600) as mesh:
        summary = measure(mesh)
    print(summary)
