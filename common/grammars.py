"""Compiles grammars with llguidance. Routers validate them, and groups mask tokens with them."""

import json
import os
import threading
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLTokenizer

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_files import ModelFiles


def lower_thread_priority() -> None:
    """Lowers this thread's priority, so that compiling a slow grammar hardly delays running requests."""
    os.nice(10)


class Grammars:
    """A cache of compiled grammars. Its methods may take long, and release the GIL while they work."""

    def __init__(self, files: ModelFiles) -> None:
        # Read eagerly: after a weight update, the folder may be deleted before the first grammar arrives.
        self._tokenizer_json = (files.folder / "tokenizer.json").read_bytes()
        self._vocabulary, self._eos = files.config.vocabulary, sorted(files.eos_ids())
        self._tokenizer_lock = threading.Lock()
        self._compiled = lru_cache(64)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        text = self._tokenizer_json.decode("utf-8-sig")
        size = max([self._vocabulary, *(1 + token["id"] for token in json.loads(text)["added_tokens"])])
        try:
            return LLTokenizer(text, size, self._eos or None)
        except ValueError as error:
            raise KvbatonError(
                f"This model's tokenizer supports no constraints or logprobs: {error}"
            ) from None

    def matcher(self, grammar: str) -> LLMatcher:
        """Returns a new matcher, positioned at the start of the grammar."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        with self._tokenizer_lock:
            tokenizer = self.tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        next_mask(matcher)
        return matcher


def next_mask(matcher: LLMatcher) -> bytes:
    """A bitmask of the tokens that may come next. Token 0 is the lowest bit of the first byte."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        cause = " ".join(matcher.get_error().partition("<state>")[0].split())[:300]
        raise KvbatonError(f"The constraint cannot be used: {cause}")
    return mask
