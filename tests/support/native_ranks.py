"""A simulated mesh whose groups run a real model on the native kernels, still in virtual time."""

import functools

import torch

from kvbaton.common.model.files import ModelFiles
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.kv.transfer_memory import KvCacheMemory
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.sharding import Shard
from kvbaton.simulation import mesh, services
from kvbaton.simulation.ranks import SimulatedRanks
from tests.support.backends import NATIVE, make_backend


def use_native_kernels(monkeypatch, model):
    """Every simulated mesh then serves this model. Returns the pages of one recurrent state."""
    files, backend = ModelFiles.open(str(model)), make_backend(NATIVE[0], threads=1)
    shard = Shard(files.config)
    decoder = Loader(shard, Checkpoint(files.weights()), backend, torch.float32).decoder(1024)
    state_pages = state.pages if (state := shard.cache.state_layout(16, "float32")) else 0

    class NativeRanks(SimulatedRanks):
        def _open_memory(self, _):
            sizes = self.sizes
            cache = backend.kv_cache(cache_shape(shard, sizes.num_blocks, sizes.block_size, torch.float32))
            cache._data.view(torch.uint8).fill_(255 if state else 100)  # Only state may leave NaN.
            self._runner = ModelRunner(backend, decoder, cache, ProcessGroups(shard), defer=True)
            return KvCacheMemory(cache, shard.cache, "float32", piece_bytes=4096)

        def _step(self, step):
            return self._runner.run(step)

    monkeypatch.setattr(services, "SimulatedRanks", NativeRanks)
    monkeypatch.setattr(mesh, "fake_cache", lambda real: real.with_state_pages(state_pages))
    monkeypatch.setattr(mesh, "_open_model", functools.cache(mesh._open_model.__wrapped__))
    return state_pages
