"""OpenAI's two shapes of logprobs."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from kvbaton.client.messages import Token

LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def for_chat(tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": _name(token), "logprob": _finite(token), "bytes": list(token.bytes)}

    content = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens]
    return {"content": content, "refusal": None}


def for_completion(tokens: Sequence[Token], offset: int) -> dict[str, Any]:
    """The chosen token is always among the alternatives. A prompt's first has none."""

    def alternatives(token: Token) -> dict[str, float | None]:
        likeliest_last = reversed([*token.top, token])  # of two that are spelled alike, that one stays
        return dict(
            sorted({_name(t): _finite(t) for t in likeliest_last}.items(), key=lambda kv: -(kv[1] or 0))
        )

    return {
        "tokens": list(map(_name, tokens)),
        "token_logprobs": list(map(_finite, tokens)),
        "top_logprobs": [None if token.logprob is None else alternatives(token) for token in tokens],
        "text_offset": list(accumulate(map(characters, tokens), initial=offset))[:-1],
    }


def characters(token: Token) -> int:
    """That begin in it."""
    return 0 if token.special else sum(byte & 0xC0 != 0x80 for byte in token.bytes)


def _name(token: Token) -> str:
    try:
        return token.bytes.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _finite(token: Token) -> float | None:
    return token.logprob if token.logprob is None or token.logprob > LEAST else LEAST
