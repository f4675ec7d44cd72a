"""Works out which tokens each constrained sequence may draw next, on threads beside the steps.

A sequence whose mask is not ready sits steps out, so a slow grammar delays only its own request.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from kvbaton.common.grammars import Grammars, next_mask, run_in_background
from kvbaton.engine.core.sequence import Sequence

PATIENCE_SECONDS = 0.004  # for which a step waits for the masks that the last one made due
THREADS = 16


@dataclass
class _Guide:
    matcher: LLMatcher | None = None
    consumed: int = 0  # of the answer's tokens
    busy: bool = False


class GrammarMasks:
    def __init__(self, grammars: Grammars, wake: Callable[[], None]) -> None:
        self._grammars, self._wake = grammars, wake
        self._guides: WeakKeyDictionary[Sequence, _Guide] = WeakKeyDictionary()
        self._compilers = ThreadPoolExecutor(THREADS, "grammar", run_in_background)
        self._maskers = ThreadPoolExecutor(THREADS, "mask")
        self._due: list[asyncio.Future[bytes]] = []

    def follow(self, sequence: Sequence, failed: Callable[[BaseException], None]) -> None:
        """Call when a sequence is made, and whenever it grows."""
        if not sequence.job.sampling.grammar:
            return
        sequence.mask, guide = None, self._guides.setdefault(sequence, _Guide())
        if guide.busy:
            return

        def done(mask: asyncio.Future[bytes]) -> None:
            guide.busy = False
            if (error := mask.exception()) and not sequence.ended:
                failed(error)
            elif not (error or sequence.ended):
                if guide.consumed < sequence.generated:
                    self.follow(sequence, failed)
                else:
                    sequence.mask = mask.result()
            self._wake()

        new = sequence.tokens[len(sequence.job.prompt) + guide.consumed :]
        guide.busy, guide.consumed, begun = True, sequence.generated, guide.matcher is not None
        work = partial(self._advance, guide, sequence.job.sampling.grammar, new)
        mask = asyncio.get_running_loop().run_in_executor(self._maskers if begun else self._compilers, work)
        mask.add_done_callback(done)
        if begun:
            self._due.append(mask)

    async def catch_up(self) -> None:
        if self._due:
            due, self._due = self._due, []
            # While masks keep coming it waits on, so only a slow one is left behind.
            while due and len(late := (await asyncio.wait(due, timeout=PATIENCE_SECONDS))[1]) < len(due):
                due = list(late)

    def _advance(self, guide: _Guide, grammar: str, tokens: list[int]) -> bytes:
        guide.matcher = matcher = guide.matcher or self._grammars.matcher(grammar)
        for token in tokens:
            if not matcher.is_stopped():  # past its end, under ignore_eos, come only end-of-sequence tokens
                matcher.consume_token(token)
        return next_mask(matcher)
