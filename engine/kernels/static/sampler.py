"""The sampler, run on the device. Only the sampled tokens and their logprobs are copied to the host."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.static.device import TorchDevice, padded
from kvbaton.engine.step import SamplingBatch, StepOutput

ADJUSTMENTS_PER_CALL = 1024
_FLOAT_PARAMS = ("temperature", "top_k", "top_p", "min_p", "uniform")


def sample(device: TorchDevice, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
    """`logits` may have rows of padding."""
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
        for start in range(0, len(adjustments), ADJUSTMENTS_PER_CALL):
            # The last adjustment is repeated as padding. That is harmless: it writes the same value again.
            index = np.arange(start, start + ADJUSTMENTS_PER_CALL).clip(max=len(adjustments) - 1)
            adjusted = device.jit(_adjust, 1)(
                adjusted, *map(device.upload, (flat_indices[index], amounts[index]))
            )
    if sampling.masks:
        adjusted = device.jit(_mask)(
            adjusted, device.upload(padded(sampling.allowed(vocabulary), rows, True))
        )
    weights = device.jit(_weights)(adjusted, device_params)
    if ((params["temperature"] > 0) & ((params["top_k"] > 0) | (params["top_p"] < 1))).any():
        weights = device.jit(_top_k_top_p)(weights, device_params)
    tokens, logprobs = (
        device.jit(_sample_tokens)(weights, logits, device_params).cpu().numpy()[:, : len(params)]
    )
    return StepOutput(tokens.astype(int).tolist(), np.where(params["wants_logprob"], logprobs, 0).tolist())


def _clamp_finite(logits: Tensor) -> Tensor:
    return torch.where(logits.isnan(), 0, logits.float().clamp(-1e30, 1e30))


def _adjust(logits: Tensor, flat_indices: Tensor, amounts: Tensor) -> Tensor:
    flat, (penalty, offset) = logits.view(-1), amounts.unbind(1)
    old = flat.index_select(0, flat_indices)
    flat.index_put_((flat_indices,), torch.where(old > 0, old / penalty, old * penalty) + offset)
    return logits


def _mask(logits: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(allowed, logits, -torch.inf)


def _weights(logits: Tensor, params: Tensor) -> Tensor:
    """Probabilities relative to the most likely token's. At temperature 0, all others get 0."""
    temperature, below = params[:, :1], logits - logits.amax(1, keepdim=True)
    return torch.where(temperature > 0, (below / temperature.clamp_min(1e-30)).exp(), (below == 0).float())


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
    """[(token, log probability), rows]. float32 holds any token id exactly."""
    temperature, _, _, min_p, uniform = params[:, :, None].unbind(1)
    weights = torch.where(weights >= min_p, weights, 0)
    cumulative = weights.cumsum(1)
    # Rounding in a parallel cumsum can let a token of weight 0 pass, so the weight is checked too.
    passed = (cumulative > torch.where(temperature > 0, uniform, 0) * cumulative[:, -1:]) & (weights > 0)
    tokens = torch.where(passed, 2, weights).argmax(1, keepdim=True)
    return torch.cat([tokens.float(), logits.float().log_softmax(1).gather(1, tokens)], 1).T
