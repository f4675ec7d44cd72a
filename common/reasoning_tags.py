"""The tags between which a model writes its reasoning."""

from typing import NamedTuple


class ReasoningTags(NamedTuple):
    start_parts: tuple[str, ...]  # a part may be a single added token
    end: str
    after_end: str = ""  # what the model writes next, whatever its answer is

    @property
    def start(self) -> str:
        return "".join(self.start_parts)

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.start_parts, self.end)

    def empty_end(self, prompt: str) -> str:
        """What follows a prompt that ends with the start tag, if there is to be no reasoning."""
        has_own_lines = prompt.endswith("<think>\n")  # as Qwen's and MiniMax's have, but not GLM-4.7's
        return f"\n{self.end}\n\n" if has_own_lines else self.end + self.after_end


# The values of `AnswerFormat.reasoning_format`, which the journal stores.
THINK, GEMMA4, HARMONY, MINIMAX_M3 = "", "gemma4", "harmony", "minimax_m3"
REASONING_TAGS = {
    HARMONY: ReasoningTags(("<|channel|>", "analysis", "<|message|>"), "<|end|>", "<|start|>assistant"),
    GEMMA4: ReasoningTags(("<|channel>", "thought"), "<channel|>"),
    MINIMAX_M3: ReasoningTags(("<mm:think>",), "</mm:think>"),
    THINK: ReasoningTags(("<think>",), "</think>"),
}
