"""A runner that queues a step on its device without waiting for the step before it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from kvbaton.engine.kernels.interface import FIRST_PENDING_TOKEN, AsyncBackend
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.step import StepInput, StepOutput

_PENDING_TOKENS = range(FIRST_PENDING_TOKEN, 2**31)


class AsyncModelRunner(ModelRunner):
    """For a group of one rank on an `AsyncBackend`. The device then never waits for Python between steps."""

    _last_end = 0.0

    def run(self, step: StepInput) -> StepOutput:
        return self.start(step)()

    def start(self, step: StepInput) -> Callable[[], StepOutput]:
        """Returns a function that waits for the output. Call those in order, from any thread."""
        start_time, sampling = time.monotonic(), step.sampling
        logits = self._forward(self._cache.prepare(step.batch_after(_PENDING_TOKENS)), sampling)
        if logits is None or sampling.num_top_logprobs:  # top logprobs need the tokens on the host
            output = self._sample(logits, sampling)
            return lambda: self._timed(output, start_time)
        wait = cast(AsyncBackend, self._backend).start_sampling(logits, sampling)
        return lambda: self._timed(wait(), start_time)

    def _timed(self, output: StepOutput, start_time: float) -> StepOutput:
        """A step that was queued behind another began when that one ended."""
        began, self._last_end = max(start_time, self._last_end), time.monotonic()
        return replace(output, seconds=self._last_end - began)
