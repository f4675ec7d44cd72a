"""The shape in which a back end allocates a rank's share of the cache."""

import torch

from kvbaton.engine.kernels.specs import CacheShape, PageShape
from kvbaton.engine.kernels.torch_ops import dtype_name
from kvbaton.engine.sharding import Shard


def cache_shape(shard: Shard, num_blocks: int, block_size: int, dtype: torch.dtype) -> CacheShape:
    """Of a pool with `num_blocks` blocks of every cache part. A draft model has the same pages."""
    held, pages = shard.cache, num_blocks * shard.group_cache.pages_per_block
    by_table = tuple(
        PageShape(
            held.page_layers[part.index], len(kv.heads), kv.head_size, kv.planes, shard.queries_per_kv(part)
        )
        for part, kv in zip(held.spec.parts, held.kv_slices, strict=True)
        for _ in range(part.pages)
    )
    state = held.state_layout(block_size, dtype_name(dtype))
    return CacheShape(by_table, pages * block_size, dtype, block_size, state)
