"""The phase that a request is in, and its time in each. `Timings` in router.proto defines the phases."""

from collections.abc import Callable, Iterable
from typing import Literal

from kvbaton.common.request_log import PHASES
from kvbaton.protos.v1.router_pb2 import Timings

Phase = Literal["queue", "prefill", "transfer", "decode", "failover"]


class RequestTimes:
    def __init__(self, clock: Callable[[], float], arrival: float, phase: Phase = "queue") -> None:
        self.clock, self.arrival, self.phase = clock, arrival, phase
        self.first_token = 0.0  # 0 until there is one
        self.on_phase_change: Callable[[], None] = lambda: None
        self._seconds = dict.fromkeys(PHASES, 0.0)  # up to the start of the present phase
        self._phase_start = self._last_token = arrival
        self._interrupted: set[int] = set()  # the choices that have yet to get over a failover

    def on_prompt_begun(self) -> None:
        """A group has the blocks to compute the prompt. After the first token, that is part of a failover."""
        if not self.first_token:
            self._interrupted.clear()
            self._enter("prefill", self.clock())

    def on_token(self, choice: int, handing_off: bool, is_last: bool) -> None:
        """`handing_off` is for a prefill group's token that a decode group is to continue from."""
        self._last_token = now = self.clock()
        if self.phase == "failover":
            if is_last or not handing_off:
                self._interrupted.discard(choice)
            if not (handing_off or self._interrupted):
                self._enter("decode", now)
        elif self.phase != "decode":
            self._enter("transfer" if handing_off else "decode", now)

    def on_interrupted(self, choices: Iterable[int]) -> None:
        """A frozen group is noticed late, so the failover starts at the last token or change of phase."""
        self._interrupted.update(choices)
        self._enter("failover", max(self._phase_start, self._last_token))

    def timings(self) -> Timings:
        present = self._seconds[self.phase] + self.clock() - self._phase_start
        return Timings(**self._seconds | {self.phase: present})

    def _enter(self, phase: Phase, start: float) -> None:
        if phase != self.phase:
            self._seconds[self.phase] += start - self._phase_start
            self.phase, self._phase_start = phase, start
            self.on_phase_change()
