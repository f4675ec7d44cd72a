"""NCCL with one rank, which is all that one GPU allows. `kvbaton selftest` checks two where there are two.

With one rank an all-reduce moves no data, so this shows only that its calls may be made in a capture.
"""

import torch

from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.distributed.process_groups import _Store
from kvbaton.engine.distributed.rendezvous import RendezvousStore
from kvbaton.engine.kernels.communicators import dist
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.runtimes import CudaRuntime


def test_collectives_start_from_our_store_and_replay_in_a_graph(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    runtime, store = CudaRuntime(0, WorkerSettings(model="m")), _Store(RendezvousStore(lambda *_: None))
    communicator = runtime.communicator(dist.PrefixStore("device 0", store), 0, 1)
    assert communicator.gather(torch.ones(1, 2), (2,)).tolist() == [[1, 1]]
    residual, part = torch.zeros(2, 4, device="cuda"), torch.ones(2, 4, device="cuda")
    replay = CudaDevice(0).capture_graph(lambda: communicator.add_to(residual, part))
    replay()
    replay()
    assert residual.eq(2).all()
    del replay
    dist.destroy_process_group()
