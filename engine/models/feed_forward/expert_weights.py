"""Reads a rank's routed experts, which a checkpoint stores one by one or in stacks."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.feed_forward import Routed
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.engine.kernels.specs import ExpertWeights
from kvbaton.engine.kernels.weights import Weights, take_rows
from kvbaton.engine.models.checkpoint import StackEntry
from kvbaton.engine.models.quantized import is_quantized
from kvbaton.engine.models.weight_loader import LayerLoader

_STACKED_NAMES = ("mlp.experts.gate_up_proj", "block_sparse_moe.experts.gate_up_proj")


def read_experts(spec: Routed, loader: LayerLoader) -> Iterator[ExpertWeights]:
    _leave_out_other_experts(spec, loader)
    is_stacked = not spec.interleaved and _is_stacked_by_transformers(spec, loader)
    expert = spec.stacked_expert if is_stacked else spec.expert
    parts = expert.matrices(spec.within_expert(loader.shard.tp))
    for number in spec.local_experts(loader.shard.tp):
        entry = replace(loader, checkpoint=StackEntry(loader.checkpoint, number, spec.experts))
        if spec.interleaved:
            yield _interleaved_expert(spec, parts, entry)
        else:
            read = (loader if "{}" in expert.names.down else entry).weights
            *gate_up, down = (read(part._replace(module=part.module.format(number))) for part in parts)
            yield ExpertWeights(gate_up, down)


def _interleaved_expert(spec: Routed, parts: list[MatrixSlice], entry: LayerLoader) -> ExpertWeights:
    def weights(part: MatrixSlice) -> Weights:
        if is_quantized(entry.checkpoint, entry.prefix + part.module):
            return entry.weights(part)
        return entry.floats(part.module, part.shape[::-1], part.columns, part.rows).T

    def bias(part: MatrixSlice) -> Tensor:
        return entry.small(f"{part.module}_bias", part.shape[:1], part.rows)

    gate, _, down = parts
    both = gate._replace(rows=range(2 * gate.rows.start, 2 * gate.rows.stop))
    joined, halves = weights(both), torch.arange(len(both.rows)).view(-1, 2).T
    adds_bias = spec.within_expert(entry.shard.tp).rank == 0  # or the all-reduce would add it for each rank
    gate_up = [take_rows(joined, rows) for rows in halves]
    return ExpertWeights(
        gate_up, weights(down), bias(both)[halves.flatten()], bias(down) if adds_bias else None
    )


def _is_stacked_by_transformers(spec: Routed, loader: LayerLoader) -> bool:
    if loader.prefix + spec.stacked_expert.names.down in loader.checkpoint:
        return True
    if any(loader.prefix + name in loader.checkpoint for name in _STACKED_NAMES):
        raise KvbatonError(
            "The experts were saved with save_original_format=False, which is not supported for this family. "
            "Load the model with transformers, and save it without that argument."
        )
    return False


def _leave_out_other_experts(spec: Routed, loader: LayerLoader) -> None:
    local, names = spec.local_experts(loader.shard.tp), (*spec.names.gate_up, spec.names.down)
    others = [number for number in range(spec.experts) if number not in local]
    if modules := tuple(f"{loader.prefix}{name.format(number)}." for number in others for name in names):
        unread = loader.checkpoint.unread(loader.prefix)
        loader.checkpoint.mark_as_read(name for name in unread if name.startswith(modules))
