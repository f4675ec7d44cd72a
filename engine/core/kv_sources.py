"""Where a request's KV may come from, other than its group's own pool and steps.

A request has a list of these, which worker/transfers.py tries in order. It computes what they do not give.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from kvbaton.protos.v1.worker_pb2 import PrefixSource


@dataclass(frozen=True)
class FromHandOff:
    """A prefill group computes the whole prompt."""


@dataclass(frozen=True)
class FromPeer:
    """Another group had a prefix in its cache, at its last report."""

    peer: PrefixSource
    is_pending: ClassVar[bool] = False

    @property
    def tokens(self) -> int:
        return self.peer.tokens


@dataclass
class FromDisk:
    tokens: int  # the length of the prefix that it has
    is_pending: bool  # the files are still being looked for, and the request gets no blocks meanwhile


KvSource = FromHandOff | FromPeer | FromDisk


class Received(NamedTuple):
    """KV that is now in a sequence's blocks, and any state. With it, the sequence can go on from `stop`."""

    starts: list[int]  # the first token of each part of KV
    stop: int
    bytes: int
