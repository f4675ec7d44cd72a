"""A rank's torch.distributed process groups, for tensor and pipeline parallelism."""

import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.distributed.rendezvous import RendezvousStore
from kvbaton.engine.kernels.capabilities import capabilities_of
from kvbaton.engine.kernels.communicators import NO_TIMEOUT, HostCommunicator, dist
from kvbaton.engine.kernels.interface import Backend, Communicator, Runtime
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.communicator import SharedMemoryCommunicator, shared_bytes
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import Ints
from kvbaton.kvtransfer.segment import SharedSegment, map_segment
from kvbaton.protos.v1.rank_pb2 import Join
from kvbaton.protos.v1.transfer_pb2 import Segment


class _Store(dist.Store):  # type: ignore[misc]
    """Adapts a `RendezvousStore` to torch.distributed's Store interface."""

    def __init__(self, store: RendezvousStore) -> None:
        super().__init__()
        self._rendezvous = store

    def set(self, key: str, value: bytes) -> None:
        self._rendezvous.set(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._rendezvous.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._rendezvous.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self._rendezvous.has, keys))

    def clone(self) -> "_Store":
        return self


class ProcessGroups:
    """Until `join` is called, the rank is alone and its shard is the whole model."""

    _tp_group: HostCommunicator  # gloo, among the ranks of its stage

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._store: Any = None
        self._device_communicator: Communicator | None = None
        self._pp_group: Any = None  # gloo, among the ranks that have its TP rank in each stage

    def join(
        self, join: Join, host: str, interface: str | None, store: RendezvousStore, runtime: Runtime
    ) -> list[int]:
        """Creates the process groups. Returns its stage's rank indices in the collective's order.

        That order alone decides which rank holds which shard.
        """
        layout, gloo = self.shard.layout, dist.ProcessGroupGloo
        options = gloo._Options()
        try:
            device = (
                gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)
            )
        except RuntimeError:
            where = f"the interface {interface}" if interface else host
            raise KvbatonError(
                f"Its collective cannot listen on {where}. Set --collective-interface to one that all the "
                f"group's hosts have; this one has {', '.join(name for _, name in socket.if_nameindex())}."
            ) from None
        options._devices, options._timeout = [device], NO_TIMEOUT
        self._store = _Store(store)

        def group(name: str, ordinal: int, size: int) -> Any:
            return gloo(dist.PrefixStore(name, self._store), ordinal, size, options)

        ordinal = join.ordinal if runtime.ordinal is None else runtime.ordinal
        self._tp_group = HostCommunicator(group(f"stage {join.stage}", ordinal, layout.tp))
        if layout.tp > 1:
            store = dist.PrefixStore(f"device {join.stage}", self._store)
            self._device_communicator = runtime.communicator(store, ordinal, layout.tp)
        # The order of the result, not the order of launch, decides which rank holds which shard.
        gathered = (self._device_communicator or self._tp_group).gather(
            torch.tensor([[float(join.rank_index)]]), (1,) * layout.tp
        )
        rank_indices = gathered.cpu()[0].int().tolist()
        self.shard = replace(self.shard, stage=join.stage, tp_rank=rank_indices.index(join.rank_index))
        self._pp_group = group(f"pipeline {self.shard.tp_rank}", join.stage, layout.pp)
        return rank_indices

    def communicator(self, backend: Backend) -> Communicator | None:
        """The device's own collectives; or shared memory, if the whole stage can map it; or else gloo."""
        shard, key = self.shard, f"segment {self.shard.stage}"
        if shard.layout.tp == 1:
            return None
        if capabilities_of(backend.name).shares_host:
            graph_runner = cast(NativeBackend, backend).graph_runner
            if shard.tp_rank == 0:
                self._segment = SharedSegment(shared_bytes(shard, graph_runner))
                self._store.set(key, self._segment.description.SerializeToString())
            memory = map_segment(Segment.FromString(self._store.get(key)))
            if all(self._tp_group.all_gather(torch.tensor(int(memory is not None)))) and memory:
                return SharedMemoryCommunicator(graph_runner, shard, memory)
        return self._device_communicator or self._tp_group

    def broadcast_tokens(self, tokens: Ints) -> Ints:
        """The other ranks have zeros for the pending tokens, so the largest of each is the right one."""
        if self.shard.layout.tp == 1:
            return tokens
        return torch.stack(self._tp_group.all_gather(torch.from_numpy(tokens.copy()))).amax(0).numpy()

    def receive(self, rows: int) -> Tensor:
        hidden = torch.empty(rows, self.shard.config.hidden)
        self._pp_group.recv([hidden], self.shard.stage - 1, 0).wait()
        return hidden

    def send(self, hidden: Tensor) -> None:
        self._pp_group.send([hidden], self.shard.stage + 1, 0).wait()
