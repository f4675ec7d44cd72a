"""Turns one choice's tokens into what its caller receives: text, reasoning, tool calls and logprobs."""

from collections.abc import Sequence
from functools import partial

from kvbaton.common.reasoning_tags import REASONING_TAGS
from kvbaton.common.sampling import finish_reason
from kvbaton.protos.v1.router_pb2 import AnswerFormat, ChoiceRecord, Event
from kvbaton.protos.v1.types_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    Sampling,
)
from kvbaton.protos.v1.worker_pb2 import SampledToken
from kvbaton.router.text.detokenizer import Detokenizer, StopChecker, StopStrings
from kvbaton.router.text.reasoning import opens_reasoning
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tool_call_parser import ToolCallParser


class OutputProcessor:
    """All its state follows from the tokens, so another router rebuilds it by adding them again."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        sampling: Sampling,
        stops: StopStrings,
        format: AnswerFormat | None,
        call_id_seed: str,
    ) -> None:
        """`format` is None unless the prompt is a chat."""
        self.tokens: list[int] = []
        self.scored = ChoiceRecord()  # only its scores are set. A message is compact, and quick to copy.
        self.finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
        self.reasoning_tokens = 0
        self._tokenizer, self._sampling = tokenizer, sampling
        keep_special = sampling.HasField("skip_special_tokens") and not sampling.skip_special_tokens
        decode = partial(tokenizer.decode, special=True) if keep_special else tokenizer.decode
        # Output that continues the prompt's text needs that text, which decides if it starts with a space.
        self._detokenizer = Detokenizer(decode, () if format and not format.continues else prompt)
        self._keep_special = keep_special
        self._stops, self._stand_ins = StopChecker(stops), stops.stand_ins
        self._parser, self._markers = None, {}
        if format and (format.thinking or format.dialect):
            is_opened = opens_reasoning(tokenizer.prompt_end(prompt), REASONING_TAGS[format.reasoning_format])
            self._parser = ToolCallParser(format, call_id_seed, is_opened)
            self._markers = {} if keep_special else tokenizer.special_markers(self._parser.markers)

    @property
    def stop_string(self) -> str:
        return self._stops.found

    def add(self, token: SampledToken, event: Event) -> None:
        """Adds the token to `event`, with any text, reasoning or tool call deltas that it completes."""
        if self._sampling.max_tokens:
            self._record(token, event)
            self.finish_reason = self._add_text(token.id, event)
        else:  # the request only echoes its prompt, and the token that the group had to sample is dropped
            self.finish_reason = FINISH_REASON_LENGTH
        if self.finish_reason:
            event.finish_reason, event.stop_string = self.finish_reason, self.stop_string

    def _record(self, token: SampledToken, event: Event) -> None:
        self.tokens.append(token.id)
        event.token_ids.append(token.id)
        if self._sampling.logprobs:
            self.scored.scores.append(token.score)
            event.logprobs.append(token.score.logprob)
            event.tokens.append(self._tokenizer.token_report(token.id, token.score))

    def _add_text(self, token: int, event: Event) -> FinishReason.ValueType:
        reason = finish_reason(self._sampling, token, len(self.tokens))
        keep_stop = self._sampling.include_stop_str_in_output
        is_dropped = reason == FINISH_REASON_STOP and not keep_stop
        text = "" if is_dropped else self._detokenizer.push(token)
        # A special token that adds no text, but that the parser or a stop string needs.
        marker = self._markers.get(token, "")
        if not marker and (is_dropped or not self._keep_special):
            marker = self._stand_ins.get(token, "")
        if reason or marker:
            text += self._detokenizer.flush() + marker
        text = self._stops.push(text, may_stop=len(self.tokens) > self._sampling.min_tokens)
        if reason := FINISH_REASON_STOP if self._stops.found else reason:
            text += self._stops.flush() + (self._stops.found if keep_stop else "")
        if self._parser is None:
            event.text += text
            return reason
        parser, was_reasoning = self._parser, self._parser.in_reasoning
        parser.push(text, bool(reason), event, is_cut=reason == FINISH_REASON_LENGTH)
        self.reasoning_tokens += was_reasoning or parser.in_reasoning
        reason = FINISH_REASON_STOP if parser.complete else reason
        called = reason == FINISH_REASON_STOP and parser.num_calls and not parser.in_call
        return FINISH_REASON_TOOL_CALLS if called else reason
