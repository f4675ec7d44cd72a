"""A chat over each of the three APIs, through its official client. Each answer joins the history as it is."""

import json
from typing import NamedTuple


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]


class Chat:
    """`answer` takes `tools` as a schema for each name, and `forced` as one of those names."""

    def __init__(self, clients, stream):
        self._openai, self._anthropic = clients
        self._stream, self.history, self._call_ids = stream, [], []

    def say(self, text):
        self.history.append({"role": "user", "content": text})


class ChatCompletions(Chat):
    def answer(self, tools, thinking=None, forced=None, schema=None):
        request = {"model": "model", "messages": self.history}
        functions = [{"name": name, "parameters": each} for name, each in tools.items()]
        if functions:
            request["tools"] = [{"type": "function", "function": function} for function in functions]
        if forced:
            request["tool_choice"] = {"type": "function", "function": {"name": forced}}
        if schema:
            named = {"name": "s", "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": named}
        if thinking is not None:
            request["reasoning_effort"] = "high" if thinking else "none"
        if self._stream:
            with self._openai.chat.completions.stream(**request) as stream:
                (choice,) = stream.until_done().current_completion_snapshot.choices
        else:
            (choice,) = self._openai.chat.completions.create(**request).choices
        message, calls = choice.message, choice.message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        self.history.append(message)
        self._call_ids = [call.id for call in calls]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Answer(getattr(message, "reasoning_content", ""), message.content or "", calls)

    def add_results(self, texts):
        for id, text in zip(self._call_ids, texts, strict=True):
            self.history.append({"role": "tool", "tool_call_id": id, "content": text})


class Responses(Chat):
    def answer(self, tools, thinking=None, forced=None, schema=None):
        request = {"model": "model", "input": self.history, "store": False}
        request["tools"] = [{"type": "function", "name": n, "parameters": s} for n, s in tools.items()]
        if forced:
            request["tool_choice"] = {"type": "function", "name": forced}
        if schema:
            request["text"] = {"format": {"type": "json_schema", "name": "s", "schema": schema}}
        if thinking is not None:
            request["reasoning"] = {"effort": "high" if thinking else "none"}
        if self._stream:
            with self._openai.responses.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = self._openai.responses.create(**request)
        assert response.status == "completed"
        self.history += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        self._call_ids = [call.call_id for call in calls]
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        return Answer(reasoning, response.output_text, [(c.name, json.loads(c.arguments)) for c in calls])

    def add_results(self, texts):
        for id, text in zip(self._call_ids, texts, strict=True):
            self.history.append({"type": "function_call_output", "call_id": id, "output": text})


class Messages(Chat):
    def answer(self, tools, thinking=None, forced=None, schema=None):
        request = {"model": "model", "messages": self.history, "max_tokens": 1000}
        request["tools"] = [{"name": name, "input_schema": each} for name, each in tools.items()]
        if forced:
            request["tool_choice"] = {"type": "tool", "name": forced}
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if thinking is not None:
            request["thinking"] = {"type": "adaptive" if thinking else "disabled"}
        if self._stream:
            with self._anthropic.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = self._anthropic.messages.create(**request)
        self.history.append({"role": "assistant", "content": message.content})
        calls = [block for block in message.content if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        self._call_ids = [call.id for call in calls]
        reasoning = "".join(block.thinking for block in message.content if block.type == "thinking")
        text = "".join(block.text for block in message.content if block.type == "text")
        return Answer(reasoning, text, [(call.name, call.input) for call in calls])

    def add_results(self, texts):
        pairs = zip(self._call_ids, texts, strict=True)
        results = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in pairs]
        self.history.append({"role": "user", "content": results})


APIS = (ChatCompletions, Responses, Messages)
