"""Gated DeltaNet and Mamba-2."""

import torch
from torch import Tensor

from kvbaton.common.model.recurrent import JoinedRows, Recurrent
from kvbaton.engine.kernels.interface import KvCache, Linear
from kvbaton.engine.kernels.specs import HeadNorm, RecurrenceSpec, RmsNorm
from kvbaton.engine.models.decoder import MixerBlock
from kvbaton.engine.models.mixers.short_conv import load_convolution
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: Recurrent, norms: Norms, loader: LayerLoader) -> MixerBlock:
    def projection(joined: JoinedRows, sensitive: bool) -> Linear:
        rows = torch.tensor(joined.order) if joined.order else None
        return loader.linear(joined.parts, rows, spec.projection_bias, sensitive)

    tp, backend = loader.shard.tp, loader.backend
    # These are apart because quantized checkpoints keep the second, which is tiny, as floats.
    qkvz_proj, scalars_proj = (
        projection(spec.channel_inputs(tp), False),
        projection(spec.head_inputs(tp), True),
    )
    norm_is_split = tp.ranks > spec.value_heads // spec.norm_heads
    recurrence = _recurrence(spec, loader, norm_is_split)
    norm = HeadNorm(_norm(spec, loader), spec.value_size, spec.norm_heads, recurrence.first_head)
    add_out_proj = loader.row_parallel(spec.output(tp), norms.after, spec.projection_bias)

    def forward(hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        qkvz = qkvz_proj.project(hidden, norms.before, batch=batch)
        scalars = scalars_proj.project(hidden, norms.before, batch=batch)
        gated, squares = cache.recur(qkvz, scalars, recurrence, batch)  # [rows, heads * value size]
        if norm_is_split:
            squares = loader.summed_over_ranks(squares)
        return add_out_proj(hidden, backend.normalize_heads(gated, squares, norm), batch)

    return forward


def _recurrence(spec: Recurrent, loader: LayerLoader, norm_is_split: bool) -> RecurrenceSpec:
    def for_each_head(name: str) -> Tensor:
        return loader.small(f"{spec.module}.{name}", (spec.value_heads,), local)

    def channels(start: int, heads: Tensor, size: int) -> Tensor:
        return start + heads[:, None] * size + torch.arange(size)

    local = spec.local_heads(loader.shard.tp)
    heads = torch.arange(local.start, local.stop)
    key_heads, (q, k, v) = heads // spec.grouped.group_size, spec.conv_starts()
    keys = [channels(start, key_heads, spec.key_size) for start in (q, k)]
    conv_channels = torch.cat([*keys, channels(v, heads, spec.value_size)], 1)
    conv_name, conv_shape = f"{spec.module}.conv1d", (spec.conv_channels, spec.taps)
    return RecurrenceSpec(
        convolution=load_convolution(loader, conv_name, conv_shape, conv_channels, spec.conv_bias),
        key_size=spec.key_size,
        key_heads=(key_heads - key_heads[0]).int(),
        decay=-for_each_head("A_log").exp(),
        step_bias=for_each_head("dt_bias"),
        step_limits=spec.step_limits,
        skip=None if spec.is_delta else for_each_head("D"),
        first_head=local.start if norm_is_split else 0,
        num_squares=spec.value_heads if norm_is_split else len(local),
    )


def _norm(spec: Recurrent, loader: LayerLoader) -> RmsNorm:
    """Gated DeltaNet's heads share their weights. No family adds an offset to these."""
    name, tp = f"{spec.module}.norm.weight", loader.shard.tp
    if spec.is_delta:
        weight = loader.small(name, (spec.value_size,)).repeat(len(spec.local_heads(tp)))
    else:
        weight = loader.small(name, (spec.value_heads * spec.value_size,), spec.output(tp).columns)
    return RmsNorm(weight, loader.shard.config.norm_eps)
