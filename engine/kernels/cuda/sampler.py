"""The sampler on a GPU: one launch for a step, with a program for each sample.

A greedy sample reads its logits once. Nothing is sorted: top-k and top-p find their thresholds by bisection.
"""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.step import SamplingBatch, StepOutput

MAX_BLOCK = 8192  # logits that a program takes at a time


def start_sampling(
    device: CudaDevice, logits: Tensor, sampling: SamplingBatch, sampled: Tensor
) -> Callable[[], StepOutput]:
    """Writes int32 [samples, (token, logprob's bits)] to `sampled`. The function returned waits for that."""
    count, vocabulary = len(sampling.params), logits.shape[1]
    params = device.upload(structured_to_unstructured(sampling.params, np.float64))
    adjustments = masks = sampled  # any tensor will do for an argument that is not read
    if len(sampling.adjustments):
        adjustments = device.upload(sampling.adjustments.view(np.int32).copy())
    if sampling.masks:
        size = 4 * triton.cdiv(vocabulary, 32)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in sampling.masks)
        masks = device.upload(np.frombuffer(joined, np.int32))
    scratch = logits.new_empty(count, vocabulary, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocabulary), MAX_BLOCK)
    arguments = logits, params, adjustments, masks, scratch, sampled, vocabulary, block
    device.launch(sample_kernel, (count,), *arguments, num_warps=max(block // 512, 1))
    download = device.start_download(sampled[:count])

    def finish() -> StepOutput:
        tokens, logprobs = download().numpy().T
        return StepOutput(tokens.tolist(), logprobs.view(np.float32).tolist())

    return finish


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    params: tl.tensor,  # float64 [samples, the fields of SampleParams]
    adjustments: tl.tensor,  # int32 [adjustments, the fields of LOGIT_ADJUSTMENT]
    masks: tl.tensor,
    scratch: tl.tensor,
    sampled: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    logits, scratch, params = logits + sample * SIZE, scratch + sample * SIZE, params + sample * 9
    temperature, top_p = tl.load(params).to(tl.float32), tl.load(params + 1).to(tl.float32)
    min_p, uniform = tl.load(params + 2).to(tl.float32), tl.load(params + 3).to(tl.float32)
    top_k, wants_logprob = tl.load(params + 4).to(tl.float32), tl.load(params + 5) != 0
    first_adjustment, num_adjustments = tl.load(params + 6).to(tl.int64), tl.load(params + 7).to(tl.int32)
    mask_index = tl.load(params + 8).to(tl.int32)

    mask, keep = masks + mask_index * ((SIZE + 31) // 32), (temperature > 0) | (num_adjustments > 0)
    highest, token = _find_highest(logits, scratch, keep, mask, mask_index >= 0, True, SIZE, BLOCK)
    if num_adjustments > 0:
        _adjust(scratch, adjustments + 3 * first_adjustment, num_adjustments, BLOCK)
        highest, token = _find_highest(scratch, scratch, False, mask, False, False, SIZE, BLOCK)
    if (temperature > 0) & (highest > float("-inf")):
        total = _to_weights(scratch, highest, temperature, SIZE, BLOCK)
        threshold = 0.0
        if (top_k > 0) & (top_k < SIZE):
            threshold, total = _find_threshold(scratch, threshold, total, top_k, True, SIZE, BLOCK)
        if top_p < 1:
            threshold, total = _find_threshold(scratch, threshold, total, top_p * total, False, SIZE, BLOCK)
        if min_p > threshold:
            threshold = min_p
            _, total, _, _ = _measure(scratch, threshold, SIZE, BLOCK)
        token = _draw(scratch, threshold, uniform * total, SIZE, BLOCK)
    logprob = tl.full((), 0, tl.float32)
    if wants_logprob:
        logprob = _finite(tl.load(logits + token)) - _log_sum_exp(logits, SIZE, BLOCK)
    tl.store(sampled + 2 * sample, token)
    tl.store(sampled + 2 * sample + 1, logprob.to(tl.int32, bitcast=True))


@triton.jit
def _finite(logits: tl.tensor) -> tl.tensor:
    wide = logits.to(tl.float32)
    return tl.where(wide == wide, tl.minimum(tl.maximum(wide, -1e30), 1e30), 0.0)


@triton.jit
def _find_highest(
    source: tl.tensor,
    scratch: tl.tensor,
    keep: tl.tensor,  # whether to copy the masked logits to `scratch`
    mask: tl.tensor,
    has_mask: tl.tensor,
    RAW: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, and the first token that has it."""
    best, best_token = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        scores = tl.load(source + token, token < SIZE, 0.0)
        if RAW:
            scores = _finite(scores)
            if has_mask:
                allowed = (tl.load(mask + token // 32, token < SIZE, 0) >> (token % 32)) & 1
                scores = tl.where(allowed != 0, scores, float("-inf"))
            if keep:
                tl.store(scratch + token, scores, token < SIZE)
        is_better = (scores > best) & (token < SIZE)
        best, best_token = tl.where(is_better, scores, best), tl.where(is_better, token, best_token)
    tl.debug_barrier()
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, best_token, SIZE))


@triton.jit
def _adjust(scratch: tl.tensor, adjustments: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        inside, fields = index < count, adjustments + 3 * index
        at = scratch + tl.load(fields, inside, 0)
        penalty = tl.load(fields + 1, inside, 0x3F800000).to(tl.float32, bitcast=True)
        offset, old = tl.load(fields + 2, inside, 0).to(tl.float32, bitcast=True), tl.load(at, inside, 0.0)
        new = tl.minimum(tl.where(old > 0, old / penalty, old * penalty) + offset, 3e38)
        tl.store(at, tl.where(new == new, new, float("-inf")), inside & (old > float("-inf")))
    tl.debug_barrier()


@triton.jit
def _to_weights(
    scratch: tl.tensor, highest: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Replaces the logits by probabilities relative to the highest, and returns their sum."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(scratch + token, token < SIZE, float("-inf")) - highest) / temperature)
        tl.store(scratch + token, weights, token < SIZE)
        sums += weights
    tl.debug_barrier()
    return tl.sum(sums)


@triton.jit
def _measure(
    scratch: tl.tensor, pivot: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The count, the sum and the least of the weights from `pivot` up, and the greatest of the others."""
    counts, sums = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), 1, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        weights = tl.load(scratch + token, token < SIZE, 0.0)
        kept = weights >= pivot
        counts, sums = counts + kept.to(tl.float32), sums + tl.where(kept, weights, 0.0)
        above = tl.minimum(above, tl.where(kept, weights, 1.0))
        below = tl.maximum(below, tl.where(kept, 0.0, weights))
    return tl.sum(counts), tl.sum(sums), tl.min(above), tl.max(below)


@triton.jit
def _find_threshold(
    scratch: tl.tensor,
    low: tl.tensor,
    total: tl.tensor,  # of the weights from `low` up
    goal: tl.tensor,
    BY_COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The highest threshold from `low` up that keeps weights whose count or sum reaches `goal`; and that sum.

    Both bounds move to weights that exist, so the search ends as soon as none lies between them.
    """
    high = tl.full((), 1, tl.float32)
    while low < high:
        # Halfway between the floats' bits is about halfway between their logarithms.
        bits = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) >> 1
        count, kept, above, below = _measure(scratch, bits.to(tl.float32, bitcast=True), SIZE, BLOCK)
        is_enough = (count if BY_COUNT else kept) >= goal
        low, total = tl.where(is_enough, above, low), tl.where(is_enough, kept, total)
        high = tl.where(is_enough, high, below)
    return low, total


@triton.jit
def _draw(
    scratch: tl.tensor, threshold: tl.tensor, target: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first token at which the kept weights add up to more than `target`, or else the last one kept."""
    found, before_found, total = 0, 0.0, 0.0
    for first in range(0, SIZE, BLOCK):
        weights = tl.load(scratch + first + tl.arange(0, BLOCK), first + tl.arange(0, BLOCK) < SIZE, 0.0)
        in_block = tl.sum(tl.where(weights >= threshold, weights, 0.0))
        is_candidate = (total <= target) & (in_block > 0)
        found, before_found = (
            tl.where(is_candidate, first, found),
            tl.where(is_candidate, total, before_found),
        )
        total += in_block
    token = found + tl.arange(0, BLOCK)
    weights = tl.load(scratch + token, token < SIZE, 0.0)
    kept = (weights >= threshold) & (weights > 0)
    has_passed = kept & (before_found + tl.cumsum(tl.where(kept, weights, 0.0), 0) > target)
    return tl.minimum(tl.min(tl.where(has_passed, token, SIZE)), tl.max(tl.where(kept, token, 0)))


@triton.jit
def _log_sum_exp(logits: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    highest, sums = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        scores = tl.where(token < SIZE, _finite(tl.load(logits + token, token < SIZE, 0.0)), float("-inf"))
        new_highest = tl.maximum(highest, scores)
        highest, sums = new_highest, sums * tl.exp(highest - new_highest) + tl.exp(scores - new_highest)
    overall = tl.max(highest)
    return overall + tl.log(tl.sum(sums * tl.exp(highest - overall)))
