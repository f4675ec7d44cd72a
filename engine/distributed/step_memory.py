"""Measures the device memory that the largest step takes, so that the KV pool can leave room for it.

The pool's size is agreed before any weights are loaded. So the step runs on one layer of each kind, with
zeros for weights. That is enough, because the layers reuse each other's buffers.
"""

import gc
from dataclasses import replace

import torch
from torch import Tensor

from kvbaton.common.model.config import ModelConfig, OuterNames
from kvbaton.engine.distributed.loaded_model import load_model, step_limits
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kernels.interface import Runtime
from kvbaton.engine.kernels.specs import WarmupShape
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.planning.group_plan import DeviceMemory
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Shard


def measure_memory(
    runtime: Runtime, shard: Shard, planned: EngineSizes, sequences: int
) -> DeviceMemory | None:
    """None if the device uses host memory."""
    if runtime.free_memory() is None:
        return None
    runtime.init_thread()
    step = _step_bytes(runtime, _one_layer_of_each_kind(shard), planned, sequences)
    gc.collect()
    runtime.release_memory()
    return DeviceMemory(runtime.free_memory() or 0, step)


def _one_layer_of_each_kind(shard: Shard) -> ModelConfig:
    """Each has all the heads, and the same part of the feed-forward block on each of a stage's ranks.

    A layer that uses another's KV or indexer does no more than that other, so it is left out.
    """
    own = (layer for layer in shard.config.layers if layer.mixer.source_layer is None)
    kinds = {(type(x.mixer), x.mixer.cache, x.mixer.rope_table, type(x.feed_forward)): x for x in own}
    tp = shard.tp
    layers = tuple(replace(layer, feed_forward=layer.feed_forward.narrowed(tp)) for layer in kinds.values())
    return replace(shard.config, layers=layers, tied_embeddings=True, stored_format=None, names=OuterNames())


def _step_bytes(runtime: Runtime, config: ModelConfig, planned: EngineSizes, sequences: int) -> int:
    limits, sizes = step_limits(planned, sequences), replace(planned, num_blocks=1)
    backend, alone = runtime.backend(limits).for_another_model("none"), ProcessGroups(Shard(config))
    # A TPU does not report the memory inside a program, so the layer is not compiled into one.
    runner = load_model(_ZeroCheckpoint([]), backend, sizes, alone, compile=False).runner
    largest = WarmupShape(limits.rows, has_prefill=limits.rows > 1, samples=limits.samples)
    return runtime.peak_memory(lambda: runner.run_shape(largest, sizes.block_size))


class _ZeroCheckpoint(Checkpoint):
    def __contains__(self, name: str) -> bool:
        """So that the LM head is tied to the embeddings, and no tensor is taken for a quantized one."""
        return name == "model.embed_tokens.weight"

    def read_as_stored(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return torch.zeros(*map(len, part), *shape[len(part) :], dtype=torch.bfloat16)
