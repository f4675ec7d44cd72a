"""Loads a rank's shard of one model, with its KV cache and its runner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch

from kvbaton.common.model.adapters import Adapter
from kvbaton.common.model.transformers_config import TransformersConfig
from kvbaton.engine.core.step_builder import max_samples
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kernels.capabilities import capabilities_of
from kvbaton.engine.kernels.interface import AsyncBackend, Backend, KvCache
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.specs import StepLimits
from kvbaton.engine.kernels.torch_ops import torch_dtype
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.models.adapter_reader import AdapterReader
from kvbaton.engine.models.async_runner import AsyncModelRunner
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Shard


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    cache: KvCache
    all_reduce: str  # the name of its communicator, if it has one
    bytes_read: int


def step_limits(sizes: EngineSizes, max_sequences: int) -> StepLimits:
    return StepLimits(sizes.max_batch_tokens, max_samples(max_sequences), max_sequences, sizes.max_model_len)


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    sizes: EngineSizes,
    process_groups: ProcessGroups,
    adapters: Sequence[Adapter] = (),
    compile: bool = True,
) -> LoadedModel:
    shard, dtype = process_groups.shard, torch_dtype(sizes.dtype)
    if isinstance(shard.config, TransformersConfig):
        return _load_through_transformers(shard.config, checkpoint, backend, sizes, process_groups)
    communicator = process_groups.communicator(backend)
    with _shared_weights(backend, checkpoint, shard, dtype, adapters) as already_packed:
        readers = list(map(AdapterReader, adapters))
        loader = Loader(shard, checkpoint, backend, dtype, communicator, already_packed, readers)
        decoder = loader.decoder(sizes.max_model_len)
        for adapter in adapters:
            adapter.check_unchanged()
    cache, is_alone = _kv_cache(backend, shard, sizes), shard.layout.ranks == 1
    runner = (AsyncModelRunner if is_alone and isinstance(backend, AsyncBackend) else ModelRunner)(
        backend,
        decoder,
        cache,
        process_groups,
        shard.is_sampler,
        compile=compile and (communicator is None or communicator.compilable),
        defer=is_alone,
    )
    return LoadedModel(runner, cache, communicator.name if communicator else "", checkpoint.bytes_read)


def _load_through_transformers(
    config: TransformersConfig,
    checkpoint: Checkpoint,
    backend: Backend,
    sizes: EngineSizes,
    alone: ProcessGroups,
) -> LoadedModel:
    # Only now, since transformers is an extra and takes seconds to import.
    from kvbaton.engine.models.transformers_impl.load import load
    from kvbaton.engine.models.transformers_impl.rows import CachedModel
    from kvbaton.engine.models.transformers_impl.runner import TransformersRunner

    shard, dtype = alone.shard, torch_dtype(sizes.dtype)
    with _shared_weights(backend, checkpoint, shard, dtype, ()) as already_packed:
        model = load(config, checkpoint, backend, dtype, sizes.max_batch_tokens, already_packed, cache_shape)
    cache = _kv_cache(backend, shard, sizes)
    runner = TransformersRunner(backend, CachedModel(model, shard, cache, sizes.max_model_len), cache, alone)
    return LoadedModel(runner, cache, "", checkpoint.bytes_read)


def _kv_cache(backend: Backend, shard: Shard, sizes: EngineSizes) -> KvCache:
    return backend.kv_cache(
        cache_shape(shard, sizes.num_blocks, sizes.block_size, torch_dtype(sizes.kv_dtype))
    )


@contextmanager
def _shared_weights(
    backend: Backend, checkpoint: Checkpoint, shard: Shard, dtype: torch.dtype, adapters: Sequence[Adapter]
) -> Iterator[bool]:
    """Load the weights inside it. Yields whether this host has them packed already."""
    if not capabilities_of(backend.name).shares_host:
        yield False
        return
    description = repr((checkpoint.version, shard, dtype, [adapter.digest for adapter in adapters]))
    # This only bounds the file's size, so the adapters get a wide margin.
    parameters = shard.parameters + 4 * sum(adapter.padded_parameters for adapter in adapters)
    shared = cast(NativeBackend, backend).share_weights(description, parameters * dtype.itemsize)
    yield shared.was_complete
    shared.finish()
