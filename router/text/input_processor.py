"""What a request comes to: its prompt's tokens, one grammar at most, and how to read the answer."""

from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.router_pb2 import AnswerFormat, GenerateRequest
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.text.constraints import call_rules, content_rule, grammar_of
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tool_call_parser import END_THINK
from kvbaton.router.text.tools import DIALECTS, callable_tools, tools_of


def process_input(
    request: GenerateRequest, tokenizer: Tokenizer
) -> tuple[list[int], Sampling, AnswerFormat | None]:
    """Only a chat's answer has a format."""
    sampling, chat, template = Sampling(), request.chat, tokenizer.template
    sampling.CopyFrom(request.sampling)
    content = content_rule(sampling)
    if not request.HasField("chat"):
        sampling.grammar = sampling.grammar or grammar_of(content, None)
        return tokenizer.encode(request), sampling, None

    tools = callable_tools(chat, tools_of(chat))
    if tools and sampling.grammar:
        raise KvbatonError("A grammar leaves no room for tool calls. Leave one of them out.", param="grammar")
    required = bool(chat.tool_name) or chat.tool_choice == "required"
    one_call = bool(chat.tool_name) or (chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls)
    calls = None
    if tools and (required or content):
        calls = call_rules(tools, DIALECTS[template.dialect], not one_call, tokenizer.added_ids.get)
    sampling.grammar = sampling.grammar or grammar_of(None if required else content, calls)

    prompt, thinking_begun = tokenizer.encode_chat(chat)
    if sampling.grammar and thinking_begun:  # a constraint holds from the first token
        prompt += tokenizer.encode_text(f"\n{END_THINK}\n\n")
    format = AnswerFormat(
        thinking=template.thinks and not sampling.grammar,
        thinking_begun=thinking_begun and not sampling.grammar,
        dialect=template.dialect if tools else "",
        tools=[tool.name for tool in tools],
        one_call=one_call,
    )
    return prompt, sampling, format
