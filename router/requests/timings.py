"""When a request passed from each phase to the next."""

import time
from dataclasses import dataclass, field

from kvbaton.protos.v1.router_pb2 import Timings


@dataclass
class Clock:
    arrived: float = field(default_factory=time.monotonic)
    began: float = 0  # to be computed. Each of these is 0 until it happens.
    first_token: float = 0
    taken_over: float = 0  # the first token from a decode group, after a hand-off

    def timings(self) -> Timings:
        began, decoding = self.began or self.first_token, self.taken_over or self.first_token
        return Timings(
            queue=began - self.arrived,
            prefill=self.first_token - began,
            transfer=decoding - self.first_token,
            decode=time.monotonic() - decoding,
        )
