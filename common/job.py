"""A validated request: all that a worker needs to know to generate its tokens."""

import math
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1 import types_pb2
from kvbaton.protos.v1.types_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
)

_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True, slots=True)
class Sampling:
    """`kvbaton.v1.Sampling` with every default filled in; the proto documents the fields."""

    max_tokens: int
    seed: int
    n: int = 1
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    logprobs: bool = False
    cache_salt: str = ""
    top_logprobs: int = 0
    echo: bool = False
    grammar: str | None = None

    def to_proto(self) -> types_pb2.Sampling:
        return types_pb2.Sampling(**{name: getattr(self, name) for name in self.__slots__})

    def finish_reason(self, token: int, generated: int) -> FinishReason.ValueType:
        """Why a choice ends with `token`, its `generated`th; 0 if it goes on, stop strings aside."""
        if generated > self.min_tokens and token in self.stop_token_ids:
            return FINISH_REASON_STOP
        return FINISH_REASON_LENGTH if generated >= self.max_tokens else FINISH_REASON_UNSPECIFIED


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    prompt: tuple[int, ...]
    sampling: Sampling

    @classmethod
    def validated(
        cls,
        id: int,
        prompt: Collection[int],
        given: types_pb2.Sampling,
        *,
        vocabulary: int,
        context: int,
        eos: Iterable[int] = (),
    ) -> Self:
        if not prompt:
            raise KvbatonError("The prompt is empty. Give at least one token.", param="prompt")
        max_tokens = _max_tokens(given, len(prompt), context)
        check_token_ids("prompt", prompt, vocabulary)
        if len(given.logit_bias) > limits.MAX_BIASES:
            raise KvbatonError(f"logit_bias may have {limits.MAX_BIASES} tokens.", param="logit_bias")
        check_token_ids("logit_bias", given.logit_bias, vocabulary)
        check_token_ids("stop_token_ids", given.stop_token_ids, vocabulary)
        _check_stops(given)
        if len(given.cache_salt) > limits.MAX_SALT_LENGTH:
            raise KvbatonError(
                f"cache_salt may have {limits.MAX_SALT_LENGTH} characters.", param="cache_salt"
            )
        stop_tokens = {*given.stop_token_ids, *(() if given.ignore_eos else eos)}
        if len(stop_tokens) > limits.MAX_STOP_TOKENS:
            raise KvbatonError(f"Give at most {limits.MAX_STOP_TOKENS} stop tokens.", param="stop_token_ids")
        if given.min_tokens and len(stop_tokens) >= vocabulary:
            raise KvbatonError("min_tokens cannot be met when every token stops.", param="stop_token_ids")

        def one_if_unset(name: str) -> float:
            return getattr(given, name) if given.HasField(name) else 1  # type: ignore[arg-type]

        sampling = Sampling(
            max_tokens=max_tokens,
            seed=given.seed if given.HasField("seed") else secrets.randbits(53),  # exact in JSON
            n=int(_within("n", one_if_unset("n"), 1, limits.MAX_CHOICES)),
            min_tokens=_within("min_tokens", given.min_tokens, 0, max_tokens),
            temperature=_within("temperature", one_if_unset("temperature"), 0, 1e6),
            top_p=_within("top_p", one_if_unset("top_p"), 0, 1),
            top_k=max(_within("top_k", given.top_k, -1, 2**31 - 1), 0),
            min_p=_within("min_p", given.min_p, 0, 1),
            presence_penalty=_within("presence_penalty", given.presence_penalty, -2, 2),
            frequency_penalty=_within("frequency_penalty", given.frequency_penalty, -2, 2),
            repetition_penalty=_within("repetition_penalty", one_if_unset("repetition_penalty"), 0.01, 100),
            logit_bias={k: _within("logit_bias", v, -100, 100) for k, v in given.logit_bias.items()},
            stop=tuple(given.stop),
            stop_token_ids=tuple(sorted(stop_tokens)),
            logprobs=given.logprobs,
            cache_salt=given.cache_salt,
            top_logprobs=_within("top_logprobs", given.top_logprobs, 0, limits.MAX_TOP_LOGPROBS),
            echo=given.echo,
            grammar=given.grammar or None,
        )
        _check_together(sampling, len(prompt))
        return cls(id, tuple(prompt), sampling)


def check_token_ids(param: str, ids: Collection[int], vocabulary: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary:
            message = f"{param} has the token id {token}, but this model's ids are 0 to {vocabulary - 1}."
            raise KvbatonError(message, param=param)


def _within(param: str, value: _Number, low: _Number, high: _Number) -> _Number:
    if math.isnan(value) or not low <= value <= high:
        raise KvbatonError(f"{param} must be from {low} to {high}, not {value}.", param=param)
    return value


def _max_tokens(given: types_pb2.Sampling, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    cause = f"This model's maximum context length is {context} tokens, and the prompt has {prompt_tokens}"
    if room < 1:
        raise KvbatonError(f"{cause}. Shorten the prompt.", param="prompt")
    if not given.HasField("max_tokens"):
        return room
    if given.max_tokens > room:
        message = f"{cause}, which leaves {room}, not {given.max_tokens}. Lower max_tokens."
        raise KvbatonError(message, param="max_tokens")
    return _within("max_tokens", given.max_tokens, 0 if given.echo else 1, room)


def _check_together(s: Sampling, prompt_tokens: int) -> None:
    if s.top_logprobs and not s.logprobs:
        raise KvbatonError("top_logprobs needs logprobs to be set.", param="top_logprobs")
    if s.grammar and s.min_tokens:
        raise KvbatonError(
            "A constraint decides where the answer ends. Leave min_tokens out.", param="min_tokens"
        )
    if s.echo and s.n * prompt_tokens * (1 + s.top_logprobs) > limits.MAX_ECHOED_LOGPROBS:
        most = f"{limits.MAX_ECHOED_LOGPROBS:,} tokens, alternatives included"
        raise KvbatonError(f"echo sends back at most {most}. Lower n or logprobs.", param="echo")


def _check_stops(given: types_pb2.Sampling) -> None:
    if len(given.stop) > limits.MAX_STOP_STRINGS:
        raise KvbatonError(f"Give at most {limits.MAX_STOP_STRINGS} stop strings.", param="stop")
    if not all(0 < len(stop) <= limits.MAX_STOP_LENGTH for stop in given.stop):
        raise KvbatonError(f"A stop string must have 1 to {limits.MAX_STOP_LENGTH} characters.", param="stop")
