"""Turns a request into its prompt's token ids, at most one grammar, and how to parse the output."""

from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.router_pb2 import AnswerFormat, GenerateRequest
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.text.constraints import build_grammar, content_rule, tool_call_rules
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tool_call_parser import THINK_END
from kvbaton.router.text.tools import TOOL_CALL_FORMATS, callable_tools, tools_of


def process_input(
    request: GenerateRequest, tokenizer: Tokenizer
) -> tuple[list[int], Sampling, AnswerFormat | None]:
    """The format is None unless the prompt is a chat."""
    sampling, chat, template = Sampling(), request.chat, tokenizer.template
    sampling.CopyFrom(request.sampling)
    content = content_rule(sampling)
    if not request.HasField("chat"):
        sampling.grammar = sampling.grammar or build_grammar(content, None)
        return tokenizer.encode(request), sampling, None

    tools = callable_tools(chat, tools_of(chat))
    if tools and sampling.grammar:
        raise KvbatonError("A grammar leaves no room for tool calls. Leave one of them out.", param="grammar")
    required = bool(chat.tool_name) or chat.tool_choice == "required"
    one_call = bool(chat.tool_name) or (chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls)
    calls = None
    if tools and (required or content):
        calls = tool_call_rules(
            tools, TOOL_CALL_FORMATS[template.tool_call_format], not one_call, tokenizer.added_ids.get
        )
    sampling.grammar = sampling.grammar or build_grammar(None if required else content, calls)

    prompt, thinking_begun = tokenizer.encode_chat(chat)
    if sampling.grammar and thinking_begun:  # a grammar applies from the first token, so end the reasoning
        prompt += tokenizer.encode_text(f"\n{THINK_END}\n\n")
    format = AnswerFormat(
        thinking=template.supports_reasoning and not sampling.grammar,
        thinking_begun=thinking_begun and not sampling.grammar,
        dialect=template.tool_call_format if tools else "",
        tools=[tool.name for tool in tools],
        one_call=one_call,
    )
    return prompt, sampling, format
