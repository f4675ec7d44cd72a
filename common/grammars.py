"""llguidance, for the router that checks a grammar and for the groups that hold an answer to it."""

import json
import os
import threading
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLTokenizer

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_files import ModelFiles


def run_in_background() -> None:
    """For threads that compile grammars: a slow one then takes little from the streams."""
    os.nice(10)


class Grammars:
    """Its methods may take long, and release the interpreter meanwhile."""

    def __init__(self, files: ModelFiles) -> None:
        # Read now: after an update, the folder may be deleted before the first grammar comes.
        self._text = (files.folder / "tokenizer.json").read_bytes()
        self._vocabulary, self._eos = files.config.vocabulary, sorted(files.eos_ids())
        self._loading = threading.Lock()
        self._compiled = lru_cache(64)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        text = self._text.decode("utf-8-sig")
        size = max([self._vocabulary, *(1 + token["id"] for token in json.loads(text)["added_tokens"])])
        try:
            return LLTokenizer(text, size, self._eos or None)
        except ValueError as error:
            raise KvbatonError(
                f"This model's tokenizer supports no constraints or logprobs: {error}"
            ) from None

    def matcher(self, grammar: str) -> LLMatcher:
        """A new one, at the grammar's start."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        with self._loading:
            tokenizer = self.tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        next_mask(matcher)
        return matcher


def next_mask(matcher: LLMatcher) -> bytes:
    """A bit for each token that may come next, the lowest first."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        cause = " ".join(matcher.get_error().partition("<state>")[0].split())[:300]
        raise KvbatonError(f"The constraint cannot be used: {cause}")
    return mask
