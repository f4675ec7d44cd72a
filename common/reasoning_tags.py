"""The tags between which a model writes its reasoning."""

from typing import NamedTuple


class ReasoningTags(NamedTuple):
    start_parts: tuple[str, ...]  # a part may be a single added token
    end: str
    empty_end: str  # follows a start that is to have no reasoning

    @property
    def start(self) -> str:
        return "".join(self.start_parts)

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.start_parts, self.end)


# The values of `AnswerFormat.reasoning_format`, which the journal stores.
THINK, GEMMA4, HARMONY = "", "gemma4", "harmony"
REASONING_TAGS = {
    HARMONY: ReasoningTags(
        ("<|channel|>", "analysis", "<|message|>"), "<|end|>", "<|end|><|start|>assistant"
    ),
    GEMMA4: ReasoningTags(("<|channel>", "thought"), "<channel|>", "<channel|>"),
    THINK: ReasoningTags(("<think>",), "</think>", "\n</think>\n\n"),
}
