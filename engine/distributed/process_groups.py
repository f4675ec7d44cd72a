"""A rank's links to the others of its group, on torch.distributed."""

import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.distributed.rendezvous import RendezvousStore
from kvbaton.engine.kernels.communicators import NEVER, HostCommunicator, dist
from kvbaton.engine.kernels.interface import Backend, Communicator, Runtime
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.communicator import SharedMemoryCommunicator, shared_bytes
from kvbaton.engine.sharding import Shard
from kvbaton.kvtransfer.segment import OwnSegment, map_segment
from kvbaton.protos.v1.rank_pb2 import Join
from kvbaton.protos.v1.transfer_pb2 import Segment


class _Store(dist.Store):  # type: ignore[misc]
    def __init__(self, store: RendezvousStore) -> None:
        super().__init__()
        self._rendezvous = store

    def set(self, key: str, value: bytes) -> None:
        self._rendezvous.post(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._rendezvous.read(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._rendezvous.read(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self._rendezvous.has, keys))

    def clone(self) -> "_Store":
        return self


class ProcessGroups:
    """Until it joins, a rank is alone and holds the whole model."""

    _stage: HostCommunicator  # the ranks of its stage

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._store: Any = None
        self._device_link: Communicator | None = None
        self._lane: Any = None  # the rank at its position in each stage

    def join(
        self, join: Join, host: str, interface: str | None, store: RendezvousStore, runtime: Runtime
    ) -> list[int]:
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
        options._devices, options._timeout = [device], NEVER
        self._store = _Store(store)

        def group(name: str, ordinal: int, size: int) -> Any:
            return gloo(dist.PrefixStore(name, self._store), ordinal, size, options)

        ordinal = join.ordinal if runtime.ordinal is None else runtime.ordinal
        self._stage = HostCommunicator(group(f"stage {join.stage}", ordinal, layout.tp))
        if layout.tp > 1:
            store = dist.PrefixStore(f"device {join.stage}", self._store)
            self._device_link = runtime.communicator(store, ordinal, layout.tp)
        order = (self._device_link or self._stage).gather(
            torch.tensor([[float(join.seat)]]), (1,) * layout.tp
        )
        seats = order.cpu()[0].int().tolist()
        self.shard = replace(self.shard, stage=join.stage, position=seats.index(join.seat))
        self._lane = group(f"lane {self.shard.position}", join.stage, layout.pp)
        return seats

    def communicator(self, backend: Backend) -> Communicator | None:
        """The device's own; or shared memory, if all of the stage can map it; or else gloo."""
        shard, key = self.shard, f"segment {self.shard.stage}"
        if shard.layout.tp == 1:
            return None
        if isinstance(backend, NativeBackend):
            if shard.position == 0:
                self._segment = OwnSegment(shared_bytes(shard, backend.graph_runner.max_rows))
                self._store.set(key, self._segment.description.SerializeToString())
            memory = map_segment(Segment.FromString(self._store.get(key)))
            if all(self._stage.all_gather(torch.tensor(int(memory is not None)))) and memory:
                return SharedMemoryCommunicator(backend.graph_runner, shard, memory)
        return self._device_link or self._stage

    def receive(self, rows: int) -> Tensor:
        hidden = torch.empty(rows, self.shard.config.hidden)
        self._lane.recv([hidden], self.shard.stage - 1, 0).wait()
        return hidden

    def send(self, hidden: Tensor) -> None:
        self._lane.send([hidden], self.shard.stage + 1, 0).wait()
