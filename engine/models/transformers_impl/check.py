"""Compares a few tokens' logprobs with transformers' own, before a model is served.

Both sides compute in float32 on the unpacked weights. So the limit can be tight, whatever the group's dtype
and quantization.
"""

from collections.abc import Callable

import numpy as np
import torch
from transformers import PreTrainedModel

from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.kernels.specs import CacheShape
from kvbaton.engine.models.transformers_impl.architecture import Unfit
from kvbaton.engine.models.transformers_impl.rows import CachedModel, RowModel
from kvbaton.engine.sharding import Shard

ShapeOf = Callable[[Shard, int, int, torch.dtype], CacheShape]  # by blocks, block size and dtype

LENGTH = 8  # of each of two sequences, and of a block
STEPS = ((range(5), range(7)), (range(5, 8), range(7, 8)))  # each sequence's positions in each step
TOLERANCE = 1e-3  # as a share of the logprobs' standard deviation


def checked(model: PreTrainedModel, shard: Shard, cache_shape: ShapeOf) -> RowModel:
    """transformers runs the sequences whole, with its own attention, masks and positions. We run chunks."""
    tokens = np.random.default_rng(0).integers(shard.config.vocabulary, size=(2, LENGTH), dtype=np.int32)
    with torch.inference_mode():
        theirs = model(input_ids=torch.from_numpy(tokens).long(), use_cache=False).logits.log_softmax(-1)
    row_model = RowModel(model)
    cache = TorchBackend().kv_cache(cache_shape(shard, 2, LENGTH, torch.float32))
    cached = CachedModel(row_model, shard, cache, LENGTH)
    for chunks in STEPS:
        rows = np.repeat([0, 1], list(map(len, chunks))), np.concatenate(chunks)
        batch = cached.batch_of(tokens[rows], chunks)
        ours = cached.logits(batch, np.arange(len(batch.tokens), dtype=np.int32)).log_softmax(-1)
        if not (error := (ours - theirs[rows]).abs().max()) <= TOLERANCE * theirs.std():
            raise Unfit(f"over our cache, its logprobs differ from transformers' own by {error:.2g}")
    return row_model
