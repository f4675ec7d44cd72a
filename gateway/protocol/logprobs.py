"""Formats logprobs for OpenAI's chat and completions APIs, which differ.

A response may have millions. So they are encoded as JSON a few at a time, and only the bytes are kept.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json

from kvbaton.client.messages import Token
from kvbaton.common.pacing import take_turn
from kvbaton.gateway.protocol.text_offsets import OutputOffsets, PromptOffsets
from kvbaton.protos.v1.router_pb2 import Event, TokenReport

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
TOKENS_PER_TURN = 32

# Takes tokens and their offsets in the text. Each field of the result is a list or None.
Format = Callable[[Sequence[Token], list[int]], dict[str, Any]]


class EncodedLogprobs:
    """A `logprobs` object. Each of its lists is held as runs of JSON items, without the brackets."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._runs = {
            name: None if items is None else [to_json(items)[1:-1]] * bool(items)
            for name, items in fields.items()
        }

    def extend(self, later: "EncodedLogprobs") -> None:
        for name, runs in self._runs.items():
            if runs is not None:
                runs += later._runs[name] or ()

    def parts(self) -> list[bytes]:
        """The JSON, in parts."""
        parts = []
        for index, (name, runs) in enumerate(self._runs.items()):
            parts += [b"," if index else b"{", to_json(name), b":"]
            parts += [b"null"] if runs is None else [b"[", *_with_commas(runs), b"]"]
        return [*parts, b"}"]


class LogprobsEncoder:
    """For the choices of one prompt."""

    def __init__(self, format: Format, keep_special: bool = False) -> None:
        """`keep_special` says that the output's text has its special tokens."""
        self._format = format
        self._offsets: defaultdict[int, OutputOffsets] = defaultdict(partial(OutputOffsets, keep_special))
        self._echo: EncodedLogprobs | None = None  # the same for every choice

    async def encode(self, event: Event) -> EncodedLogprobs:
        encoded, offsets = EncodedLogprobs(self._format([], [])), self._offsets[event.choice]
        if event.HasField("echo"):
            if self._echo is None:
                self._echo = EncodedLogprobs(self._format([], []))
                await self._add(self._echo, event.echo.tokens, PromptOffsets(event.echo.text).of_next)
            encoded.extend(self._echo)
            offsets.position = len(event.echo.text)
        await self._add(encoded, event.tokens, offsets.of_next)
        return encoded

    async def _add(
        self, encoded: EncodedLogprobs, reports: Sequence[TokenReport], offset_of: Callable[[Token], int]
    ) -> None:
        for start in range(0, len(reports), TOKENS_PER_TURN):
            if start:
                await take_turn()
            tokens = list(map(Token.of, reports[start : start + TOKENS_PER_TURN]))
            encoded.extend(EncodedLogprobs(self._format(tokens, list(map(offset_of, tokens)))))


def _with_commas(items: list[bytes]) -> list[bytes]:
    parts = [b","] * (2 * len(items))
    parts[::2] = items
    return parts[:-1]


def for_chat(tokens: Sequence[Token], offsets: list[int]) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": _token_text(token), "logprob": _finite_logprob(token), "bytes": list(token.bytes)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def for_completion(tokens: Sequence[Token], offsets: list[int]) -> dict[str, Any]:
    """The chosen token is always among the alternatives. A prompt's first token has none."""

    def alternatives(token: Token) -> dict[str, float | None]:
        likeliest_last = reversed([*token.top, token])  # of two tokens with equal text, the likelier wins
        return dict(
            sorted(
                {_token_text(t): _finite_logprob(t) for t in likeliest_last}.items(),
                key=lambda kv: -(kv[1] or 0),
            )
        )

    return {
        "tokens": list(map(_token_text, tokens)),
        "token_logprobs": list(map(_finite_logprob, tokens)),
        "top_logprobs": [None if token.logprob is None else alternatives(token) for token in tokens],
        "text_offset": offsets,
    }


def _token_text(token: Token) -> str:
    try:
        return token.bytes.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _finite_logprob(token: Token) -> float | None:
    return token.logprob if token.logprob is None or token.logprob > MIN_LOGPROB else MIN_LOGPROB
