"""Decides from a chat's prompt and --reasoning-parser whether the output begins with reasoning."""

from enum import Enum, auto
from typing import Any

from kvbaton.common.reasoning_tags import THINK_END, THINK_START


class Reasoning(Enum):
    NONE = auto()
    POSSIBLE = auto()  # if the output begins with <think>
    ASSUMED = auto()  # up to </think>, with or without a <think>. Without one, a tool call also ends it.
    OPENED = auto()  # up to </think>, because the prompt ends with <think>


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)


def reasoning_after(
    prompt: str, continued: str | None, variables: dict[str, Any], parser: str, template_has_tags: bool
) -> Reasoning:
    """`continued` is the last message's text if the output continues it. `variables` are the template's.

    As in vLLM, a named parser needs no <think>, and qwen3 also heeds enable_thinking.
    """
    if opens_reasoning(prompt):
        return Reasoning.OPENED
    if parser == "auto":
        return Reasoning.POSSIBLE if template_has_tags else Reasoning.NONE
    if continued is not None:
        assumed = continued.rfind(THINK_START) > continued.rfind(THINK_END)
    else:
        is_off = parser == "qwen3" and not variables.get("enable_thinking", True)
        assumed = not (is_off or prompt.rstrip().endswith(THINK_END))
    return Reasoning.ASSUMED if assumed else Reasoning.POSSIBLE
