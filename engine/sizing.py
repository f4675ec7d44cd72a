"""Settles a group's types and sizes from its settings, its model and the memory that it has."""

from dataclasses import dataclass

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_config import DTYPE_BYTES, ModelConfig
from kvbaton.common.settings import EngineSettings

PROCESS_BYTES = 350 << 20  # Python, torch and a step's buffers


@dataclass(frozen=True)
class Sizes:
    dtype: str
    kv_dtype: str
    block_size: int
    blocks: int
    context: int  # the longest sequence


def plan_sizes(config: ModelConfig, settings: EngineSettings, memory: int) -> Sizes:
    dtype = config.dtype if settings.dtype == "auto" else settings.dtype
    kv_dtype = dtype if settings.kv_dtype == "auto" else settings.kv_dtype
    context = config.context_within(settings.max_model_len)
    weights = config.parameters * DTYPE_BYTES[dtype]
    block = (
        2 * config.layers * config.kv_heads * config.head_size * settings.block_size * DTYPE_BYTES[kv_dtype]
    )
    spare = memory - weights - PROCESS_BYTES
    if spare < block:
        raise KvbatonError(
            f"A group needs {_gib(weights + PROCESS_BYTES)} before any KV, {_gib(weights)} of it for "
            f"{dtype} weights, but has {_gib(memory)}. Run fewer groups (--prefill 0 is one), or a smaller "
            "model or --dtype.",
            Code.RESOURCE_EXHAUSTED,
        )
    if settings.kv_blocks and settings.kv_blocks * block > spare:
        raise KvbatonError(
            f"--kv-blocks {settings.kv_blocks} needs {_gib(settings.kv_blocks * block)}, but the weights "
            f"leave {_gib(spare)}: at most {spare // block} blocks.",
            Code.RESOURCE_EXHAUSTED,
        )
    # Past a full context for every sequence and as much again of cache, more is of little use.
    useful = 2 * settings.max_sequences * -(-context // settings.block_size)
    blocks = settings.kv_blocks or max(min(int(spare * settings.kv_memory_fraction) // block, useful), 1)
    if settings.max_model_len and not settings.kv_blocks and blocks * settings.block_size < context:
        raise KvbatonError(
            f"--max-model-len {context} does not fit a KV pool of {blocks * settings.block_size} tokens. "
            "Lower it, or raise --kv-memory-fraction.",
            Code.RESOURCE_EXHAUSTED,
        )
    return Sizes(dtype, kv_dtype, settings.block_size, blocks, min(context, blocks * settings.block_size))


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
