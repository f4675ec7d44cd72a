"""Formats logprobs for OpenAI's chat and completions APIs, which differ."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from kvbaton.client.messages import Token

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def for_chat(tokens: Sequence[Token]) -> dict[str, Any]:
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
