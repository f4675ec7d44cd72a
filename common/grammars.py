"""Compiles grammars with llguidance. Routers check them, and groups mask tokens with them.

llguidance can crash on a grammar, or work on it for minutes. So all but `tokenizer` is called in a sandbox.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple, Self

from llguidance import LLMatcher, LLTokenizer

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.tokenizer_files import eos_ids, tokenizer_json

MAX_DRAFT_SECONDS = 0.002  # of CPU time. Once a call has taken this long, it cuts the drafts short.


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokens, held in memory because its folder may be deleted after a weight update."""

    tokenizer_json: bytes
    size: int
    eos_ids: frozenset[int]

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        definition = tokenizer_json(files)
        return cls(definition, files.config.vocabulary, eos_ids(files, definition))


class Guess(NamedTuple):
    """A choice's next tokens, as guessed without its grammar."""

    tokens: tuple[int, ...]
    max_length: int  # of the draft that the grammar makes of it


class DraftToken(NamedTuple):
    id: int
    next_mask: bytes
    is_forced: bool  # the grammar allows no other text here


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(16)(self._compile)
        self._grammar = ""
        self._stop_ids: frozenset[int] = frozenset()
        self._matchers: dict[int, LLMatcher] = {}

    @classmethod
    def preloaded(cls, vocabulary: Vocabulary) -> Self:
        """For a fork server, so that no worker has to load the tokenizer."""
        (grammars := cls(vocabulary)).preload()
        return grammars

    def preload(self) -> None:
        with suppress(KvbatonError):
            _ = self.tokenizer

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        vocabulary, text = self._vocabulary, self._vocabulary.tokenizer_json.decode("utf-8-sig")
        size = max([vocabulary.size, *(1 + token["id"] for token in json.loads(text)["added_tokens"])])
        try:
            return LLTokenizer(text, size, sorted(vocabulary.eos_ids) or None)
        except ValueError as error:
            raise KvbatonError(
                f"This model's tokenizer supports no constraints or logprobs: {error}"
            ) from None

    def matcher(self, grammar: str) -> LLMatcher:
        """Returns a new matcher, positioned at the start of the grammar."""
        return self._compiled(grammar).deep_copy()

    def allowed(self, matcher: LLMatcher) -> bytes:
        """`next_mask`, also where the grammar spells out an added token, such as </think>, as text.

        llguidance forces that token there, and then refuses it. The text is written in ordinary tokens.
        """
        forced, mask = matcher.compute_ff_tokens()[:1], next_mask(matcher)
        if forced and self.tokenizer.is_special_token(forced[0]) and not matcher.validate_tokens(forced):
            token = self.tokenizer.greedy_tokenize(matcher.compute_ff_bytes().decode(errors="ignore"))[0]
            return (1 << token).to_bytes(len(mask), "little")
        return mask

    def begin(self, grammar: str, stop_ids: Iterable[int] = ()) -> None:
        """Compiles the grammar that `advance` is to follow. Raises if it cannot be used.

        The request's `stop_ids` may come wherever the grammar may end, as the end-of-sequence tokens may.
        """
        self._compiled(grammar)
        self._grammar, self._matchers = grammar, {}
        self._stop_ids = self._vocabulary.eos_ids.union(stop_ids)

    def advance(
        self, new_tokens: dict[int, list[int]], guesses: dict[int, Guess]
    ) -> dict[int, tuple[bytes, list[DraftToken]]]:
        """Takes the tokens that some choices have gained since the last call.

        Returns each choice's mask, and a draft for each that has a guess.
        """
        deadline, masks = time.thread_time() + MAX_DRAFT_SECONDS, {}
        for choice, tokens in new_tokens.items():
            matcher = self._matchers[choice] = self._matchers.get(choice) or self.matcher(self._grammar)
            for token in tokens:
                self._consume(matcher, token)
            masks[choice] = self._mask(matcher)
        drafts = {
            choice: list(islice(self._draft(choice, masks[choice], guess.tokens, deadline), guess.max_length))
            for choice, guess in guesses.items()
            if time.thread_time() < deadline
        }
        return {choice: (mask, drafts.get(choice, [])) for choice, mask in masks.items()}

    def _draft(
        self, choice: int, mask: bytes, guess: tuple[int, ...], deadline: float
    ) -> Iterator[DraftToken]:
        """The guess as far as the grammar allows it, and then the text that the grammar forces."""
        matcher = self._matchers[choice].deep_copy()
        with suppress(KvbatonError):  # the request fails only if it really gets that far
            while time.thread_time() < deadline and not matcher.is_stopped():
                forced = matcher.compute_ff_bytes()
                if guess and _allows(mask, guess[0]):
                    token, guess = guess[0], guess[1:]
                elif spelled := [t for t in self._first_token(matcher, forced) if _allows(mask, t)]:
                    token, guess = spelled[0], ()
                else:
                    return
                if token in self._stop_ids:  # the answer usually ends there, and the matcher would not move
                    return
                self._consume(matcher, token)
                yield DraftToken(token, mask := self._mask(matcher), bool(forced))

    def _first_token(self, matcher: LLMatcher, forced: bytes) -> list[int]:
        """llguidance holds back the end of a forced text, which a longer token may begin with."""
        return (matcher.compute_ff_tokens() or self.tokenizer.tokenize_bytes(forced))[:1] if forced else []

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        next_mask(matcher)
        return matcher

    def _consume(self, matcher: LLMatcher, token: int) -> None:
        """With ignore_eos, more tokens follow an end-of-sequence token. They go on where the text was."""
        if not (matcher.is_stopped() or token in self._stop_ids):
            matcher.consume_token(token)

    def _mask(self, matcher: LLMatcher) -> bytes:
        mask = bytearray(self.allowed(matcher))
        for token in self._stop_ids if matcher.is_accepting() else ():
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)


def next_mask(matcher: LLMatcher) -> bytes:
    """A bitmask of the tokens that may come next. Token 0 is the lowest bit of the first byte."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise KvbatonError(f"The constraint cannot be used: {cause_in(matcher.get_error())}")
    return mask


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def cause_in(error: str) -> str:
    """llguidance's error in one line, without the state or the lines of the grammar that follow it."""
    return " ".join(re.split(r"<state>|\n *\d+ \| ", error)[0].split())[:300]
