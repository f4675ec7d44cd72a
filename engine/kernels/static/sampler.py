"""The sampler, run on the device. Only the sampled tokens and their logprobs are copied to the host."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.static.device import TorchDevice, padded
from kvbaton.engine.step import Ints, SamplingBatch, StepOutput

ADJUSTMENTS_PER_CALL = 1024
ROWS_PER_CALL = 8  # of the passes that only some rows need: grammar masks, and sorting
_FLOAT_PARAMS = ("temperature", "top_k", "top_p", "min_p", "uniform")


def sample(device: TorchDevice, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
    """`logits` may have rows of padding. A plain greedy step is one program, and uploads nothing."""
    params = sampling.params
    if params["temperature"].any() or len(sampling.adjustments) or sampling.masks:
        sampled = _sample_in_passes(device, logits, sampling)
    else:
        sampled = device.jit(_most_likely)(logits)
    tokens, logprobs = sampled.cpu().numpy()[:, : len(params)]
    return StepOutput(tokens.astype(int).tolist(), np.where(params["wants_logprob"], logprobs, 0).tolist())


def _sample_in_passes(device: TorchDevice, logits: Tensor, sampling: SamplingBatch) -> Tensor:
    params, (rows, vocabulary) = sampling.params, logits.shape
    float_params = np.stack([params[name] for name in _FLOAT_PARAMS], 1).astype(np.float32)
    device_params = device.upload(padded(float_params, rows))
    adjusted = device.jit(_clamp_finite)(logits)
    if len(sampling.adjustments):
        adjustments = np.concatenate(
            [
                sampling.adjustments[first:][:count]
                for first, count in params[["first_adjustment", "num_adjustments"]]
            ]
        )
        flat_indices = (
            np.repeat(np.arange(len(params), dtype=np.int32), params["num_adjustments"]) * vocabulary
            + adjustments["token"]
        )
        amounts = np.stack([adjustments["penalty"], adjustments["offset"]], 1)
        for index in _calls(len(adjustments), ADJUSTMENTS_PER_CALL):
            adjusted = device.jit(_adjust, 1)(
                adjusted, *map(device.upload, (flat_indices[index], amounts[index]))
            )
    if sampling.masks:
        masked = np.flatnonzero(params["mask_index"] >= 0).astype(np.int32)
        allowed = replace(sampling, params=params[masked]).allowed(vocabulary)
        for index in _calls(len(masked), ROWS_PER_CALL):
            adjusted = device.jit(_mask, 1)(adjusted, *map(device.upload, (masked[index], allowed[index])))
    weights = device.jit(_weights)(adjusted, device_params)
    is_cut = (params["temperature"] > 0) & ((params["top_k"] > 0) | (params["top_p"] < 1))
    cut = np.flatnonzero(is_cut).astype(np.int32)
    for index in _calls(len(cut), ROWS_PER_CALL):
        weights = device.jit(_cut_rows, 1)(weights, device.upload(cut[index]), device_params)
    return device.jit(_sample_tokens)(weights, logits, device_params)


def _calls(count: int, size: int) -> Iterator[Ints]:
    """`size` indices at a time. The last one is repeated as padding, and so writes the same values again."""
    for start in range(0, count, size):
        yield np.arange(start, start + size, dtype=np.int32).clip(max=count - 1)


def _most_likely(logits: Tensor) -> Tensor:
    return _with_logprobs(_clamp_finite(logits).argmax(1, keepdim=True), logits)


def _with_logprobs(tokens: Tensor, logits: Tensor) -> Tensor:
    """[(token, log probability), rows]. float32 holds any token id exactly."""
    return torch.cat([tokens.float(), logits.float().log_softmax(1).gather(1, tokens)], 1).T


def _clamp_finite(logits: Tensor) -> Tensor:
    return torch.where(logits.isnan(), 0, logits.float().clamp(-1e30, 1e30))


def _adjust(logits: Tensor, flat_indices: Tensor, amounts: Tensor) -> Tensor:
    flat, (penalty, offset) = logits.view(-1), amounts.unbind(1)
    old = flat.index_select(0, flat_indices)
    flat.index_put_((flat_indices,), torch.where(old > 0, old / penalty, old * penalty) + offset)
    return logits


def _mask(logits: Tensor, rows: Tensor, allowed: Tensor) -> Tensor:
    return logits.index_put_((rows,), torch.where(allowed, logits.index_select(0, rows), -torch.inf))


def _weights(logits: Tensor, params: Tensor) -> Tensor:
    """Probabilities relative to the most likely token's. At temperature 0, all others get 0."""
    temperature, below = params[:, :1], logits - logits.amax(1, keepdim=True)
    return torch.where(temperature > 0, (below / temperature.clamp_min(1e-30)).exp(), (below == 0).float())


def _cut_rows(weights: Tensor, rows: Tensor, params: Tensor) -> Tensor:
    cut = _top_k_top_p(weights.index_select(0, rows), params.index_select(0, rows))
    return weights.index_put_((rows,), cut)


def _top_k_top_p(weights: Tensor, params: Tensor) -> Tensor:
    top_k, top_p, vocabulary = params[:, 1:2], params[:, 2:3], weights.shape[1]
    descending = weights.sort(descending=True).values
    last = torch.where(top_k > 0, top_k.clamp_max(vocabulary), vocabulary).long() - 1
    threshold = descending.gather(1, last)
    descending = torch.where(descending >= threshold, descending, 0)
    cumulative = descending.cumsum(1)
    needed = (cumulative - descending < top_p * cumulative[:, -1:]) | (top_p >= 1)
    threshold = torch.maximum(threshold, torch.where(needed, descending, 1).amin(1, keepdim=True))
    return torch.where(weights >= threshold, weights, 0)


def _sample_tokens(weights: Tensor, logits: Tensor, params: Tensor) -> Tensor:
    temperature, _, _, min_p, uniform = params[:, :, None].unbind(1)
    weights = torch.where(weights >= min_p, weights, 0)
    cumulative = weights.cumsum(1)
    # Rounding in a parallel cumsum can let a token of weight 0 pass, so the weight is checked too.
    passed = (cumulative > torch.where(temperature > 0, uniform, 0) * cumulative[:, -1:]) & (weights > 0)
    return _with_logprobs(torch.where(passed, 2, weights).argmax(1, keepdim=True), logits)
