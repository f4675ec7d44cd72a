"""Computes a group's dtypes, KV pool size and token limits from its settings, model and memory."""

from dataclasses import dataclass, replace

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.adapters import open_adapters
from kvbaton.common.model.cache import DTYPE_BYTES, RankCache
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.devices.hardware import DeviceKind
from kvbaton.engine.kernels.capabilities import Capabilities, capabilities_for
from kvbaton.engine.planning.draft_model import draft_quantization, open_draft_model
from kvbaton.engine.planning.weight_memory import WeightMemory
from kvbaton.engine.sharding import Layout, Shard, shards

PROCESS_BYTES = 350 << 20  # a rank's overhead: Python, torch and a step's buffers
USUAL_ROPE_BYTES = 64 << 20  # the part of that which is for RoPE's tables. Larger ones add to it.


@dataclass(frozen=True)
class EngineSizes:
    dtype: str
    kv_dtype: str
    block_size: int
    num_blocks: int  # each is a block of every part of the cache
    max_model_len: int  # the longest sequence, in tokens; at most what the pool can serve
    max_batch_tokens: int
    state_pages: int = 0  # for one recurrent state


@dataclass(frozen=True)
class RankNeeds:
    """Bytes."""

    weights: tuple[int, ...]  # of the model with its adapters, and of the draft model if this rank has one
    block: int  # of one KV block of every part, for both
    state: int  # of its share of the model's recurrent state, as a hand-off moves it
    state_pages: int  # not bytes: the pages that one recurrent state takes, for either


def plan_sizes(
    config: ModelConfig, settings: EngineSettings, memory: int, kind: DeviceKind = "cpu", step_bytes: int = 0
) -> EngineSizes:
    """`memory` is the bytes for each rank. All ranks get as many blocks as the most constrained can hold.

    `step_bytes` is a step's measured memory, which replaces the estimate if it is more.
    """
    backend = capabilities_for(kind, settings)
    dtype, kv_dtype = _resolve_dtypes(config, settings, backend)
    context = config.resolve_max_model_len(settings.max_model_len)
    batch_tokens = settings.max_batch_tokens or backend.max_batch_tokens
    fixed = PROCESS_BYTES + max(DTYPE_BYTES["float32"] * context * config.rope_values - USUAL_ROPE_BYTES, 0)
    overhead = max(fixed + _dense_expert_bytes(config, settings, backend) * batch_tokens, step_bytes)
    ranks = rank_needs(config, settings, kind)
    cache = config.cache_for(settings.tp, settings.pp).with_state_pages(
        max(rank.state_pages for rank in ranks)
    )
    needs = [(sum(rank.weights), rank.block) for rank in ranks]
    weights, block = min(needs, key=lambda need: (memory - need[0] - overhead) / need[1])
    spare = memory - weights - overhead
    if spare < block:
        stored = _format_in_memory(config, settings, backend)
        for_step = f"A step takes {gib(overhead)}, and less with a lower --max-batch-tokens. "
        raise KvbatonError(
            f"A rank needs {gib(weights + overhead)} before any KV, {gib(weights)} of it for {stored} "
            f"weights{' and the --draft-model' if settings.draft_model else ''}, but has {gib(memory)}. "
            f"{for_step if overhead > fixed else ''}"
            "Run fewer groups (--prefill 0 is one), spread the "
            "model over more devices or hosts with --tp or --pp, or on CPUs use --quantization int8 or int4.",
            Code.RESOURCE_EXHAUSTED,
        )
    if settings.kv_blocks and settings.kv_blocks * block > spare:
        raise KvbatonError(
            f"--kv-blocks {settings.kv_blocks} needs {gib(settings.kv_blocks * block)}, but the weights "
            f"and a step leave {gib(spare)}: at most {spare // block} blocks.",
            Code.RESOURCE_EXHAUSTED,
        )

    def blocks_for(length: int) -> int:
        return -(-cache.most_pages(length, settings.block_size, batch_tokens) // cache.pages_per_block)

    context_blocks = blocks_for(context)
    # The pool is capped at a full context for every sequence, plus as much again for the prefix cache.
    useful = 2 * settings.max_sequences * context_blocks
    if backend.max_pool_bytes and not settings.kv_memory_fraction:
        least = context_blocks if settings.max_model_len else blocks_for(1)
        useful = min(useful, max(backend.max_pool_bytes // block, least))
    affordable = int(spare * (settings.kv_memory_fraction or backend.kv_memory_fraction)) // block
    blocks = settings.kv_blocks or max(min(affordable, useful), 1)
    if not (longest := cache.longest_sequence(blocks, settings.block_size, batch_tokens, context)):
        fix = "Raise --kv-blocks." if settings.kv_blocks else "Raise --kv-memory-fraction or --memory."
        raise KvbatonError(
            f"A KV pool of {blocks} blocks is too small for one sequence. With its recurrent state, that "
            f"takes from {blocks_for(1)} to {context_blocks} blocks. {fix}",
            Code.RESOURCE_EXHAUSTED,
        )
    if settings.max_model_len and not settings.kv_blocks and longest < context:
        raise KvbatonError(
            f"--max-model-len {context} does not fit a KV pool of {longest} tokens. "
            "Lower it, or raise --kv-memory-fraction.",
            Code.RESOURCE_EXHAUSTED,
        )
    backend.check_page_table(settings.max_sequences, longest, settings.block_size)
    return EngineSizes(dtype, kv_dtype, settings.block_size, blocks, longest, batch_tokens, cache.state_pages)


def rank_needs(config: ModelConfig, settings: EngineSettings, kind: DeviceKind = "cpu") -> list[RankNeeds]:
    backend, draft = capabilities_for(kind, settings), open_draft_model(settings)
    dtype, kv_dtype = _resolve_dtypes(config, settings, backend)
    adapter_parameters = sum(adapter.padded_parameters for adapter in open_adapters(settings, config))

    def weight_bytes(shard: Shard, quantization: str) -> int:
        return WeightMemory(backend, quantization, dtype).bytes_of(shard)

    def needs(shard: Shard) -> RankNeeds:
        adapters = adapter_parameters * DTYPE_BYTES[dtype] * len(shard.layers) // len(config.layers)
        weights, caches = [weight_bytes(shard, settings.quantization) + adapters], [shard.cache]
        if draft and shard.is_sampler:
            whole = Shard(draft.config, drafts_for=shard.group_cache)
            weights.append(weight_bytes(whole, draft_quantization(settings, backend)))
            caches.append(whole.cache)
        token = sum(_padded(cache, kv_dtype, backend).token_bytes(kv_dtype) for cache in caches)
        layouts = filter(None, (cache.state_layout(settings.block_size, kv_dtype) for cache in caches))
        state_pages = max((layout.pages for layout in layouts), default=0)
        state = sum(each.state_rows * each.token_bytes(kv_dtype) for each in shard.cache.slices)
        block = shard.group_cache.pages_per_block * settings.block_size * token
        return RankNeeds(tuple(weights), block, state, state_pages)

    return list(map(needs, shards(config, Layout.of(settings))))


def note_on_widening(config: ModelConfig, settings: EngineSettings, kind: DeviceKind) -> str | None:
    """What a quantized checkpoint takes in memory, if the device has no kernel for its format."""
    backend = capabilities_for(kind, settings)
    if not (widened := _widened_formats(config, settings, backend)):
        return None
    whole = settings.model_copy(update={"tp": 1, "pp": 1, "draft_model": None})
    size = rank_needs(config, whole, kind)[0].weights[0]
    cause = f"This device has no kernel for {' and '.join(widened)} weights."
    used = _format_of_floats(config, settings, backend)
    return f"{cause} They are converted to {used}, which takes {gib(size)}."


def _padded(cache: RankCache, kv_dtype: str, backend: Capabilities) -> RankCache:
    slices = []
    for each in cache.kv_slices:
        heads, size = backend.padded_kv_shape(len(each.heads), each.head_size, DTYPE_BYTES[kv_dtype])
        slices.append(replace(each, heads=range(heads), head_size=size))
    return replace(cache, slices=(*slices, *cache.slices[len(slices) :]))


def _widened_formats(config: ModelConfig, settings: EngineSettings, backend: Capabilities) -> list[str]:
    """Those of a quantized checkpoint that the back end does not multiply by as they are stored."""
    memory = WeightMemory(backend, settings.quantization, _resolve_dtypes(config, settings, backend)[0])
    formats = config.stored_format.formats if config.stored_format else ()
    return list(dict.fromkeys(str(each) for each in formats if not memory.keeps(each, config)))


def _format_of_floats(config: ModelConfig, settings: EngineSettings, backend: Capabilities) -> str:
    if settings.quantization != "none":
        return settings.quantization
    return _resolve_dtypes(config, settings, backend)[0]


def _format_in_memory(config: ModelConfig, settings: EngineSettings, backend: Capabilities) -> str:
    if config.stored_format and not _widened_formats(config, settings, backend):
        return str(config.stored_format)
    return _format_of_floats(config, settings, backend)


def _dense_expert_bytes(config: ModelConfig, settings: EngineSettings, backend: Capabilities) -> int:
    """A token's activations where every expert is computed: about four float32 values for each channel."""
    if backend.routes_experts:
        return 0
    tp = Shard(config, Layout.of(settings)).tp
    blocks = (each.narrowed(tp) for each in config.mixtures)
    return 16 * max((each.experts * each.size for each in blocks), default=0)


def _resolve_dtypes(config: ModelConfig, settings: EngineSettings, backend: Capabilities) -> tuple[str, str]:
    """The dtypes of unquantized weights and of the KV cache."""
    if not backend.has_float16 and "float16" in (settings.dtype, settings.kv_dtype):
        raise KvbatonError("A TPU has no float16. Leave out --dtype and --kv-dtype, or give bfloat16.")
    usual = "bfloat16" if config.dtype == "float16" and not backend.has_float16 else config.dtype
    dtype = usual if settings.dtype == "auto" else settings.dtype
    return dtype, dtype if settings.kv_dtype == "auto" else settings.kv_dtype


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
