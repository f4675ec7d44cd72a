"""Computes which tokens each sequence with a grammar may sample next, on threads beside the steps.

A sequence whose mask is not ready is left out of steps, so a slow grammar delays only its own request.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from kvbaton.common.grammars import Grammars, lower_thread_priority, next_mask
from kvbaton.engine.core.sequence import Sequence, SequenceState

MAX_WAIT_SECONDS = 0.004  # how long the next step waits for one more mask
THREADS = 16


@dataclass
class _Progress:
    matcher: LLMatcher | None = None  # None until the grammar is compiled
    num_consumed: int = 0  # output tokens that the matcher has been given
    busy: bool = False


class GrammarMasks:
    def __init__(self, grammars: Grammars, wake: Callable[[], None]) -> None:
        """`wake` is called whenever a mask is ready or has failed."""
        self._grammars, self._wake = grammars, wake
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._compile_threads = ThreadPoolExecutor(THREADS, "grammar", lower_thread_priority)
        self._mask_threads = ThreadPoolExecutor(THREADS, "mask")
        self._expected_soon: list[asyncio.Future[bytes]] = []
        self._failures: list[tuple[Sequence, BaseException]] = []

    def start(self, sequence: Sequence) -> None:
        """Starts to compute `sequence.grammar_mask` for its present tokens."""
        progress = self._progress.setdefault(sequence, _Progress())
        if progress.busy or sequence.grammar_mask is not None:
            return
        new_tokens = sequence.tokens[len(sequence.request.prompt) + progress.num_consumed :]
        progress.busy, progress.num_consumed = True, sequence.num_output
        is_compiled = progress.matcher is not None
        threads = self._mask_threads if is_compiled else self._compile_threads
        mask = asyncio.get_running_loop().run_in_executor(
            threads, self._compute, progress, sequence.request.grammar, new_tokens
        )
        mask.add_done_callback(partial(self._store, sequence, progress))
        if is_compiled:
            self._expected_soon.append(mask)

    async def wait_briefly(self) -> None:
        """Waits for the masks of compiled grammars while they keep arriving, so that only a slow one
        misses the next step."""
        pending, self._expected_soon = self._expected_soon, []
        while pending:
            done, late = await asyncio.wait(pending, timeout=MAX_WAIT_SECONDS)
            pending = list(late) if done else []

    def take_failures(self) -> list[tuple[Sequence, BaseException]]:
        failures, self._failures = self._failures, []
        return failures

    def _compute(self, progress: _Progress, grammar: str, tokens: list[int]) -> bytes:
        progress.matcher = matcher = progress.matcher or self._grammars.matcher(grammar)
        for token in tokens:
            if not matcher.is_stopped():  # with ignore_eos, end-of-sequence tokens follow the grammar's end
                matcher.consume_token(token)
        return next_mask(matcher)

    def _store(self, sequence: Sequence, progress: _Progress, mask: asyncio.Future[bytes]) -> None:
        progress.busy = False
        if error := mask.exception():
            self._failures.append((sequence, error))
        elif progress.num_consumed == sequence.num_output:
            sequence.grammar_mask = mask.result()
        elif sequence.state is not SequenceState.FINISHED:  # it grew meanwhile
            self.start(sequence)
        self._wake()
