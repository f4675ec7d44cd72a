"""When a request passed from each phase to the next."""

from collections.abc import Callable
from dataclasses import dataclass

from kvbaton.protos.v1.router_pb2 import Timings

PHASES = tuple(Timings.DESCRIPTOR.fields_by_name)


@dataclass
class RequestTimes:
    """Each time is 0 until its event has happened."""

    clock: Callable[[], float]
    arrival: float
    allocation: float = 0  # of blocks, by the group that computes the prompt
    first_token: float = 0
    first_decode_token: float = 0  # after a hand-off

    def timings(self) -> Timings:
        allocation = self.allocation or self.first_token
        decoding = self.first_decode_token or self.first_token
        return Timings(
            queue=allocation - self.arrival,
            prefill=self.first_token - allocation,
            transfer=decoding - self.first_token,
            decode=self.clock() - decoding,
        )
