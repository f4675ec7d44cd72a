"""Computes a group's dtypes, KV pool size and token limits from its settings, model and memory."""

import math
from dataclasses import dataclass

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.adapters import open_adapters
from kvbaton.common.model.cache import DTYPE_BYTES
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.quantized import StoredFormat
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.devices.hardware import DeviceKind
from kvbaton.engine.devices.tpu import check_page_table, padded_kv_shape
from kvbaton.engine.kernels.native.variants import built_variants
from kvbaton.engine.planning.draft_model import draft_quantization, open_draft_model
from kvbaton.engine.quantization import bytes_per_stored_weight, bytes_per_weight
from kvbaton.engine.sharding import Layout, Shard, shards

PROCESS_BYTES = 350 << 20  # a rank's overhead: Python, torch and a step's buffers
XLA_CPU_POOL_BYTES = 256 << 20  # by default, since XLA's CPU device makes its whole pool resident at once
CUDA_PACKING = 1.06  # on quantized weights, for the padding and the repeated scales of the kernels' layout
# The defaults of (--kv-memory-fraction, --max-batch-tokens). The fraction is lower on CPUs, since other
# processes need the host's memory too.
CPU_DEFAULTS, DEVICE_DEFAULTS = (0.5, 256), (0.85, 2048)


@dataclass(frozen=True)
class EngineSizes:
    dtype: str
    kv_dtype: str
    block_size: int
    num_blocks: int
    max_model_len: int  # the longest sequence, in tokens; at most the pool's size
    max_batch_tokens: int


@dataclass(frozen=True)
class RankNeeds:
    """Bytes."""

    weights: tuple[int, ...]  # of the model with its adapters, and of the draft model if this rank has one
    block: int  # of one KV block, for both


def plan_sizes(
    config: ModelConfig, settings: EngineSettings, memory: int, kind: DeviceKind = "cpu", step_bytes: int = 0
) -> EngineSizes:
    """`memory` is the bytes for each rank. All ranks get as many blocks as the most constrained can hold.

    `step_bytes` is a step's measured memory, which replaces the estimate if it is more.
    """
    dtype, kv_dtype = _resolve_dtypes(config, settings, kind)
    context = config.resolve_max_model_len(settings.max_model_len)
    fraction, batch_tokens = CPU_DEFAULTS if kind == "cpu" else DEVICE_DEFAULTS
    batch_tokens = settings.max_batch_tokens or batch_tokens
    overhead = max(PROCESS_BYTES + _dense_expert_bytes(config, settings, kind) * batch_tokens, step_bytes)
    needs = [(sum(rank.weights), rank.block) for rank in rank_needs(config, settings, kind)]
    weights, block = min(needs, key=lambda need: (memory - need[0] - overhead) / need[1])
    spare = memory - weights - overhead
    if spare < block:
        stored = _format_in_memory(config, settings, kind)
        for_step = f"A step takes {gib(overhead)}, and less with a lower --max-batch-tokens. "
        raise KvbatonError(
            f"A rank needs {gib(weights + overhead)} before any KV, {gib(weights)} of it for {stored} "
            f"weights{' and the --draft-model' if settings.draft_model else ''}, but has {gib(memory)}. "
            f"{for_step if overhead > PROCESS_BYTES else ''}"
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
    # The pool is capped at a full context for every sequence, plus as much again for the prefix cache.
    context_blocks = -(-context // settings.block_size)
    useful = 2 * settings.max_sequences * context_blocks
    if kind == "cpu" and settings.device == "xla" and not settings.kv_memory_fraction:
        useful = min(
            useful, max(XLA_CPU_POOL_BYTES // block, context_blocks if settings.max_model_len else 1)
        )
    affordable = int(spare * (settings.kv_memory_fraction or fraction)) // block
    blocks = settings.kv_blocks or max(min(affordable, useful), 1)
    if settings.max_model_len and not settings.kv_blocks and blocks * settings.block_size < context:
        raise KvbatonError(
            f"--max-model-len {context} does not fit a KV pool of {blocks * settings.block_size} tokens. "
            "Lower it, or raise --kv-memory-fraction.",
            Code.RESOURCE_EXHAUSTED,
        )
    context = min(context, blocks * settings.block_size)
    if kind == "xla":
        check_page_table(settings.max_sequences, context, settings.block_size)
    return EngineSizes(dtype, kv_dtype, settings.block_size, blocks, context, batch_tokens)


def rank_needs(config: ModelConfig, settings: EngineSettings, kind: DeviceKind = "cpu") -> list[RankNeeds]:
    dtype, kv_dtype = _resolve_dtypes(config, settings, kind)
    draft, is_native = open_draft_model(settings), _is_native(settings, kind)
    adapter_parameters = sum(adapter.padded_parameters for adapter in open_adapters(settings, config))

    def weight_bytes(shard: Shard, quantization: str) -> int:
        usual, sensitive = (bytes_per_weight(quantization, dtype, each) for each in (False, True))
        if stored := _format_kept(shard.config, settings, kind):
            usual = bytes_per_stored_weight(stored, shard.config.dtype)
        if kind == "cuda" and usual < DTYPE_BYTES[dtype]:
            usual *= CUDA_PACKING
        return int(usual * shard.parameters + (sensitive - usual) * shard.sensitive_parameters)

    def block_bytes(shard: Shard) -> int:
        head, size = (len(shard.kv_heads), shard.config.head_size), DTYPE_BYTES[kv_dtype]
        channels = math.prod(padded_kv_shape(*head, size) if kind == "xla" else head)
        return settings.block_size * len(shard.layers) * 2 * channels * size

    def needs(shard: Shard) -> RankNeeds:
        models: list[tuple[Shard, str]] = [(shard, settings.quantization)]
        if draft and shard.is_sampler:
            models.append((Shard(draft.config), draft_quantization(settings, is_native)))
        weights = [weight_bytes(*model) for model in models]
        weights[0] += adapter_parameters * DTYPE_BYTES[dtype] * len(shard.layers) // config.layers
        return RankNeeds(tuple(weights), sum(block_bytes(s) for s, _ in models))

    return list(map(needs, shards(config, Layout(settings.tp, settings.pp))))


def note_on_widening(config: ModelConfig, settings: EngineSettings, kind: DeviceKind) -> str | None:
    """What a quantized checkpoint takes in memory, if the device has no kernel for its format."""
    stored, used = config.stored_format, _format_in_memory(config, settings, kind)
    if stored is None or used == str(stored):
        return None
    whole = settings.model_copy(update={"tp": 1, "pp": 1, "draft_model": None})
    size = rank_needs(config, whole, kind)[0].weights[0]
    cause = f"This device has no kernel for {stored} weights."
    return f"{cause} They are converted to {used}, which takes {gib(size)}."


def _is_native(settings: EngineSettings, kind: DeviceKind) -> bool:
    on_cpu = kind == "cpu" and settings.device in ("auto", "cpu")
    return on_cpu and settings.kernels != "torch" and bool(built_variants())


def _format_kept(config: ModelConfig, settings: EngineSettings, kind: DeviceKind) -> StoredFormat | None:
    """The checkpoint's quantized format, if the device multiplies by it as it is stored."""
    stored = config.stored_format
    if kind == "cuda" and stored and stored.reorders_inputs and config.experts:
        return None
    if stored and stored.is_integer:
        return stored if kind == "cuda" or _is_native(settings, kind) else None
    return stored if kind == "cuda" and settings.quantization == "none" else None


def _format_in_memory(config: ModelConfig, settings: EngineSettings, kind: DeviceKind) -> str:
    if stored := _format_kept(config, settings, kind):
        return str(stored)
    return (
        _resolve_dtypes(config, settings, kind)[0]
        if settings.quantization == "none"
        else settings.quantization
    )


def _dense_expert_bytes(config: ModelConfig, settings: EngineSettings, kind: DeviceKind) -> int:
    """A token's activations where every expert is computed: about four float32 values for each channel."""
    is_routed = kind == "cuda" or _is_native(settings, kind)
    return 0 if is_routed else 16 * config.experts * config.expert_intermediate // settings.tp


def _resolve_dtypes(config: ModelConfig, settings: EngineSettings, kind: DeviceKind) -> tuple[str, str]:
    """The dtypes of unquantized weights and of the KV cache. A TPU's attention kernel has no float16."""
    if kind == "xla" and "float16" in (settings.dtype, settings.kv_dtype):
        raise KvbatonError("A TPU has no float16. Leave out --dtype and --kv-dtype, or give bfloat16.")
    usual = "bfloat16" if (kind, config.dtype) == ("xla", "float16") else config.dtype
    dtype = usual if settings.dtype == "auto" else settings.dtype
    return dtype, dtype if settings.kv_dtype == "auto" else settings.kv_dtype


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
