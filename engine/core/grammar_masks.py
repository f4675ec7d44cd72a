"""Computes which tokens each sequence with a grammar may sample next, in a sandbox beside the steps.

A sequence whose mask is not ready is left out of steps, so a slow grammar delays only its own request.
Each request has a sandbox worker of its own while it has blocks, so a crash there ends only that request.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from kvbaton.common.grammars import Grammars, Guess
from kvbaton.common.sandbox.pool import Sandbox, Session
from kvbaton.common.sandbox.process import WorkerDied
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Draft, Sequence

# The next step waits for masks while they keep arriving, so that only a slow one misses it.
MAX_WAIT_SECONDS, MAX_WAITS = 0.004, 12


@dataclass
class _Progress:
    session: Session | None = None  # None until the grammar is compiled
    level: int = 0  # of the sandbox; it rises when masks take too long
    num_consumed: Counter[int] = field(default_factory=Counter)  # by choice: output tokens sent to the worker
    task: asyncio.Task[None] | None = None  # while masks are being computed


class GrammarMasks:
    def __init__(
        self,
        sandbox: Sandbox[Grammars],
        sequences_of: Callable[[EngineRequest], list[Sequence]],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called whenever a mask is ready or has failed."""
        self._sandbox, self._sequences_of, self._wake = sandbox, sequences_of, wake
        self._progress: dict[EngineRequest, _Progress] = {}
        self._expected_soon: list[asyncio.Task[None]] = []
        self._failures: list[tuple[EngineRequest, Exception]] = []

    def update(self, running: Iterable[Sequence]) -> None:
        """Starts on the masks that these sequences lack, and stops all work for other requests."""
        requests = {sequence.request: None for sequence in running if sequence.request.grammar}
        for request in [request for request in self._progress if request not in requests]:
            self._stop(self._progress.pop(request))
        for request in requests:
            progress = self._progress.setdefault(request, _Progress())
            if progress.task is None and self._lacking_masks(request):
                progress.task = asyncio.create_task(self._run(request, progress))
                if progress.session:
                    self._expected_soon.append(progress.task)

    async def wait_briefly(self) -> None:
        pending, self._expected_soon = self._expected_soon, []
        for _ in range(MAX_WAITS):
            if pending:
                done, late = await asyncio.wait(pending, timeout=MAX_WAIT_SECONDS)
                pending = list(late) if done else []

    def take_failures(self) -> list[tuple[EngineRequest, Exception]]:
        failures, self._failures = self._failures, []
        return failures

    async def _run(self, request: EngineRequest, progress: _Progress) -> None:
        try:
            while True:  # `open` raises once no level is left
                with suppress(WorkerDied):
                    return await self._compute(request, progress)
                progress.session, progress.level = None, progress.level + 1
        except Exception as error:
            self._failures.append((request, error))
        finally:
            progress.task = None
            self._wake()

    async def _compute(self, request: EngineRequest, progress: _Progress) -> None:
        if progress.session is None:
            progress.num_consumed.clear()
            stop_ids = request.sampling.stop_token_ids[:]
            begin = partial(Grammars.begin, grammar=request.grammar, stop_ids=stop_ids)
            progress.session, _ = await self._sandbox.open(request.tenant, begin, progress.level)
            progress.level = progress.session.level
        # A sequence that has several choices has no output yet, so any one of them can stand for it.
        asked = {s: (s.choices[0], s.num_output, s.draft) for s in self._lacking_masks(request)}
        new_tokens, guesses = {}, {}
        for sequence, (choice, num_output, draft) in asked.items():
            new_tokens[choice] = sequence.tokens[len(request.prompt) + progress.num_consumed[choice] :]
            progress.num_consumed[choice] = num_output
            if draft.max_length and not progress.level:  # so a draft never causes the last level's failure
                guesses[choice] = Guess(draft.tokens, draft.max_length)
        advance = partial(Grammars.advance, new_tokens=new_tokens, guesses=guesses)
        results = await self._sandbox.call(progress.session, advance)
        for sequence, (choice, num_output, _) in asked.items():
            if sequence.num_output == num_output:  # otherwise a hand-off has ended meanwhile
                sequence.grammar_mask, drafted = results[choice]
                tokens, masks, forced = zip(*drafted, strict=True) if drafted else ((), (), ())
                sequence.draft = Draft(tokens, masks, forced)

    def _stop(self, progress: _Progress) -> None:
        def release(*_: object) -> None:
            if progress.session:
                self._sandbox.release(progress.session)

        if progress.task:
            progress.task.add_done_callback(release)
            progress.task.cancel()
        else:
            release()

    def _lacking_masks(self, request: EngineRequest) -> list[Sequence]:
        return [s for s in self._sequences_of(request) if s.lacks_mask and s.has_blocks]
