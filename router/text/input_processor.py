"""Turns a request into its prompt's token ids, at most one grammar, and how to parse the output."""

import json

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.router_pb2 import AnswerFormat, GenerateRequest
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.text.constraints import (
    calls_grammar,
    content_grammar,
    content_rule,
    enforced,
    strict_calls_grammar,
)
from kvbaton.router.text.lark import Lark
from kvbaton.router.text.reasoning import Reasoning
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tools import callable_tools, tools_of


def process_input(
    request: GenerateRequest, tokenizer: Tokenizer
) -> tuple[list[int], Sampling, AnswerFormat | None]:
    """The format is None unless the prompt is a chat."""
    sampling, chat = Sampling(), request.chat
    sampling.CopyFrom(request.sampling)
    content = content_rule(sampling)
    required = bool(chat.tool_name) or chat.tool_choice == "required"
    constrained = bool(content or sampling.grammar or required)  # from the first token to the last
    if constrained and sampling.min_tokens:
        message = "A constraint decides where the answer ends. Leave min_tokens out."
        raise KvbatonError(message, param="min_tokens")
    if not request.HasField("chat"):
        sampling.grammar = sampling.grammar or content_grammar(content)
        return tokenizer.encode(request), sampling, None

    call_format, tags = tokenizer.template.tool_call_format, tokenizer.reasoning.tags
    given, lark = tools_of(chat), Lark(tokenizer.grammar_ids, call_format.inner_markers)
    tools = [enforced(tool) if constrained or tool.strict else tool for tool in callable_tools(chat, given)]
    one_call = bool(chat.tool_name) or (chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls)
    if not tools:
        sampling.grammar = sampling.grammar or content_grammar(content)
    elif sampling.grammar:
        raise KvbatonError("A grammar leaves no room for tool calls. Leave one of them out.", param="grammar")
    elif constrained:
        sampling.grammar = calls_grammar(
            tools, call_format, not one_call, lark, None if required else content
        )
    elif any(tool.strict for tool in tools):
        sampling.grammar = strict_calls_grammar(tools, call_format, not one_call, lark, tags)

    # With tool_choice "none", a history of calls may still lead the model to begin one.
    suppress_calls = bool(chat.tools and not tools and not constrained)
    opening = tokenizer.added_ids.get(call_format.opening, tokenizer.vocabulary)
    if suppress_calls and opening < tokenizer.vocabulary and len(sampling.logit_bias) < limits.MAX_BIASES:
        sampling.logit_bias[opening] = -100

    prompt, reasoning, generation_prompt_tokens = tokenizer.encode_chat(chat)
    if constrained:  # the grammar leaves no room for reasoning, so the prompt goes on to where it begins
        text = tags.empty_end(tokenizer.prompt_end(prompt)) if reasoning is Reasoning.OPENED else ""
        text += "" if tools or chat.continue_final_message else call_format.before_content
        prompt += (ending := tokenizer.encode_text(text) if text else [])
        generation_prompt_tokens += len(ending) if generation_prompt_tokens else 0
    format = AnswerFormat(
        thinking=reasoning is not Reasoning.NONE and not constrained,
        thinking_begun=reasoning in (Reasoning.OPENED, Reasoning.ASSUMED) and not constrained,
        reasoning_format=tokenizer.reasoning.format,
        dialect=call_format.name if tools or suppress_calls else "",
        tools=[tool.name for tool in (given if suppress_calls else tools)],
        calls_forbidden=suppress_calls,
        one_call=one_call,
        parameter_types=[json.dumps(t) for t in map(call_format.parameter_types, tools) if t is not None],
        continues=chat.continue_final_message,
        generation_prompt_tokens=generation_prompt_tokens,
    )
    return prompt, sampling, format
