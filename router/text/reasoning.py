"""Decides from the chat template, a prompt and --reasoning-parser how the output's reasoning is marked."""

from enum import Enum, auto
from typing import Any

from kvbaton.common.errors import KvbatonError
from kvbaton.common.reasoning_tags import GEMMA4, HARMONY, MINIMAX_M3, REASONING_TAGS, THINK, ReasoningTags
from kvbaton.router.text.tool_formats.base import ToolCallFormat
from kvbaton.router.text.tool_formats.harmony import Harmony

_FORMAT_OF_PARSER = {"gemma4": GEMMA4, "openai_gptoss": HARMONY}  # the others are for <think>
# As in vLLM, these parsers need no start tag.
_ALWAYS_ASSUME = ("deepseek_r1", "minimax_m2", "minimax_m2_append_think")
_ASSUME_UNLESS_OFF = ("qwen3", "glm45", "glm47", "kimi_k2", "nemotron_v3")


class Reasoning(Enum):
    NONE = auto()
    POSSIBLE = auto()  # if the output begins with the start tag
    ASSUMED = auto()  # up to the end tag, with or without a start tag. Without one, a tool call also ends it.
    OPENED = auto()  # up to the end tag, because the prompt ends with the start tag


class ReasoningRules:
    def __init__(self, template: str, parser: str, call_format: ToolCallFormat) -> None:
        """`parser` is --reasoning-parser."""
        if parser == "auto":
            shown = (name for name in (HARMONY, GEMMA4) if REASONING_TAGS[name].start_parts[0] in template)
            self.format = next(shown, call_format.reasoning_format)
        else:
            is_m3 = parser.startswith("minimax") and call_format.reasoning_format == MINIMAX_M3
            self.format = _FORMAT_OF_PARSER.get(parser, MINIMAX_M3 if is_m3 else THINK)
        if (self.format == HARMONY) != (call_format.reasoning_format == HARMONY):
            raise KvbatonError(
                "Harmony, the format of gpt-oss, has both reasoning and tool calls, so it cannot be mixed "
                "with another. Leave --tool-call-parser and --reasoning-parser out."
            )
        self.tags, self._parser = REASONING_TAGS[self.format], parser
        # A template that only strips reasoning from earlier answers has no start tag.
        has_tag = self.tags.start in template or self.tags.end in template
        self._may_reason = has_tag or parser != "auto" or self.format != THINK

    def after(self, prompt: str, continued: str | None, variables: dict[str, Any]) -> Reasoning:
        """`continued` is the last message's text if the output goes on with it, and None otherwise."""
        tags, parser = self.tags, self._parser
        if opens_reasoning(prompt, tags):
            return Reasoning.OPENED
        if parser not in (*_ALWAYS_ASSUME, *_ASSUME_UNLESS_OFF):
            return Reasoning.POSSIBLE if self._may_reason else Reasoning.NONE
        if continued is not None:
            assumed = continued.rfind(tags.start) > continued.rfind(tags.end)
        else:
            is_on = all(variables.get(name, True) for name in ("enable_thinking", "thinking"))
            assumed = (is_on or parser in _ALWAYS_ASSUME) and not prompt.rstrip().endswith(tags.end)
        return Reasoning.ASSUMED if assumed else Reasoning.POSSIBLE


def call_parser_beside(reasoning_parser: str, call_parser: str) -> str:
    """The --tool-call-parser to use. To name harmony for reasoning is to name it for calls."""
    is_implied = call_parser == "auto" and _FORMAT_OF_PARSER.get(reasoning_parser) == HARMONY
    return Harmony.parser_names[0] if is_implied else call_parser


def opens_reasoning(prompt: str, tags: ReasoningTags) -> bool:
    return prompt.rstrip().endswith(tags.start)
