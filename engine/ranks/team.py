"""A rank's links to the others of its group, on torch.distributed."""

import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.kernels.interface import Backend, Collective
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.collective import SharedMemoryCollective, shared_bytes
from kvbaton.engine.models.sharding import Shard
from kvbaton.engine.ranks.board import Board
from kvbaton.kvtransfer.segment import OwnSegment, map_segment
from kvbaton.protos.v1.rank_pb2 import Join
from kvbaton.protos.v1.transfer_pb2 import Segment

dist: Any = torch.distributed  # its stubs lack what a group of our own needs
_NEVER = timedelta(days=1)  # the group times every wait, and knows better whom to blame


class _Store(dist.Store):  # type: ignore[misc]
    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board

    def set(self, key: str, value: bytes) -> None:
        self._board.post(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._board.read(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._board.read(key)


class Team:
    """Until it joins, a rank is alone and holds the whole model."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._store: Any = None
        self._stage: Any = None  # the ranks of its stage
        self._lane: Any = None  # the rank at its position in each stage

    def join(self, join: Join, host: str, interface: str | None, board: Board) -> list[int]:
        """Returns its stage's seats in the collective's order, which alone decides who holds which shard."""
        layout, gloo = self.shard.layout, dist.ProcessGroupGloo
        options = gloo._Options()
        try:
            device = (
                gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)
            )
        except RuntimeError:
            place = f"the interface {interface}" if interface else host
            raise KvbatonError(
                f"Its collective cannot listen on {place}. Set --collective-interface to one that all the "
                f"group's hosts have; this one has {', '.join(name for _, name in socket.if_nameindex())}."
            ) from None
        options._devices, options._timeout = [device], _NEVER
        self._store = _Store(board)

        def group(name: str, ordinal: int, size: int) -> Any:
            return gloo(dist.PrefixStore(name, self._store), ordinal, size, options)

        self._stage = group(f"stage {join.stage}", join.ordinal, layout.tp)
        seats = [int(seat) for seat in _all_gather(self._stage, torch.tensor(join.seat))]
        self.shard = replace(self.shard, stage=join.stage, position=seats.index(join.seat))
        self._lane = group(f"lane {self.shard.position}", join.stage, layout.pp)
        return seats

    def collective(self, backend: Backend) -> Collective | None:
        """Shared memory if all of the stage can map it, and else gloo."""
        shard, key = self.shard, f"segment {self.shard.stage}"
        if shard.layout.tp == 1:
            return None
        if isinstance(backend, NativeBackend):
            if shard.position == 0:
                self._segment = OwnSegment(shared_bytes(shard, backend.machine.max_rows))
                self._store.set(key, self._segment.description.SerializeToString())
            memory = map_segment(Segment.FromString(self._store.get(key)))
            if all(_all_gather(self._stage, torch.tensor(int(memory is not None)))) and memory:
                return SharedMemoryCollective(backend.machine, shard, memory)
        return GlooCollective(self._stage, shard)

    def receive(self, rows: int) -> Tensor:
        hidden = torch.empty(rows, self.shard.config.hidden)
        self._lane.recv([hidden], self.shard.stage - 1, 0).wait()
        return hidden

    def send(self, hidden: Tensor) -> None:
        self._lane.send([hidden], self.shard.stage + 1, 0).wait()


class GlooCollective:
    name = "gloo"
    compilable = False

    def __init__(self, group: Any, shard: Shard) -> None:
        self._group = group
        self._widths = [len(replace(shard, position=i).vocabulary) for i in range(shard.layout.tp)]

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        # Not gloo's all-reduce: the order of its sum depends on the tensor's size, and so on the batch.
        first, *others = _all_gather(self._group, part)
        return residual + sum(others, first)

    def gather(self, logits: Tensor) -> Tensor:
        padded = _all_gather(self._group, F.pad(logits, (0, max(self._widths) - logits.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(padded, self._widths, strict=True)], dim=1)


def _all_gather(group: Any, own: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(group.size())]
    group.allgather([parts], [own]).wait()
    return parts
