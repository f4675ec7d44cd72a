"""The shape in which a back end allocates a rank's share of the cache."""

import torch

from kvbaton.engine.kernels.interface import CacheShape
from kvbaton.engine.kernels.torch_ops import dtype_name
from kvbaton.engine.sharding import Shard


def cache_shape(shard: Shard, num_blocks: int, block_size: int, dtype: torch.dtype) -> CacheShape:
    """Of a pool with `num_blocks` blocks of every cache part. A draft model has the same pages."""
    held, pages = shard.cache, num_blocks * (shard.drafts_for or shard.config.cache).pages_per_block
    (heads,) = {(len(each.heads), each.head_size) for each in held.kv_slices}  # all pages have one shape
    slots, tables = pages * block_size, held.spec.pages_per_block
    state = held.state_layout(block_size, dtype_name(dtype))
    return CacheShape(held.page_layers, *heads, slots, dtype, block_size, shard.queries_per_kv, tables, state)
