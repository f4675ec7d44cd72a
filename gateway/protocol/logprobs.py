"""Formats logprobs for OpenAI's chat and completions APIs, which differ.

A response may have millions. So they are encoded as JSON a few at a time, and only the bytes are kept.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from pydantic_core import to_json

from kvbaton.client.messages import Token
from kvbaton.common.pacing import take_turn
from kvbaton.protos.v1.router_pb2 import Event, TokenReport

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
TOKENS_PER_TURN = 32

# Takes tokens and the first one's offset in the text. Each field of the result is a list or None.
Format = Callable[[Sequence[Token], int], dict[str, Any]]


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

    def __init__(self, format: Format) -> None:
        self._format = format
        self._offsets: Counter[int] = Counter()  # by choice: characters so far
        self._echo: tuple[EncodedLogprobs, int] | None = None  # the same for every choice

    async def encode(self, event: Event) -> EncodedLogprobs:
        encoded, self._offsets[event.choice] = await self._encode(event.tokens, await self._start(event))
        if self._echo and event.HasField("echo"):
            own, encoded = encoded, EncodedLogprobs(self._format([], 0))
            encoded.extend(self._echo[0])
            encoded.extend(own)
        return encoded

    async def _start(self, event: Event) -> int:
        """The offset of the event's own tokens."""
        if not event.HasField("echo"):
            return self._offsets[event.choice]
        self._echo = self._echo or await self._encode(event.echo.tokens, 0)
        return self._echo[1]

    async def _encode(self, reports: Sequence[TokenReport], offset: int) -> tuple[EncodedLogprobs, int]:
        encoded = EncodedLogprobs(self._format([], 0))
        for start in range(0, len(reports), TOKENS_PER_TURN):
            if start:
                await take_turn()
            tokens = list(map(Token.of, reports[start : start + TOKENS_PER_TURN]))
            encoded.extend(EncodedLogprobs(self._format(tokens, offset)))
            offset += sum(map(num_characters, tokens))
        return encoded, offset


def _with_commas(items: list[bytes]) -> list[bytes]:
    parts = [b","] * (2 * len(items))
    parts[::2] = items
    return parts[:-1]


def for_chat(tokens: Sequence[Token], offset: int) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": _token_text(token), "logprob": _finite_logprob(token), "bytes": list(token.bytes)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def for_completion(tokens: Sequence[Token], offset: int) -> dict[str, Any]:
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
        "text_offset": list(accumulate(map(num_characters, tokens), initial=offset))[:-1],
    }


def num_characters(token: Token) -> int:
    """The number of UTF-8 characters that begin in this token."""
    return 0 if token.special else sum(byte & 0xC0 != 0x80 for byte in token.bytes)


def _token_text(token: Token) -> str:
    try:
        return token.bytes.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _finite_logprob(token: Token) -> float | None:
    return token.logprob if token.logprob is None or token.logprob > MIN_LOGPROB else MIN_LOGPROB
