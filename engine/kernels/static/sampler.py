"""The sampler, on the device. Only the drawn tokens and their log probabilities come back."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.static.device import Device, padded
from kvbaton.engine.step import SamplingBatch, StepOutput

EDITS_AT_A_TIME = 1024
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "uniform")


def sample(device: Device, logits: Tensor, draws: SamplingBatch) -> StepOutput:
    """`logits` may have rows of padding."""
    d, (rows, vocabulary) = draws.settings, logits.shape
    settings = np.stack([d[name] for name in _SETTINGS], 1).astype(np.float32)
    on_device = device.upload(padded(settings, rows))
    edited = device.program(_finite)(logits)
    if len(draws.edits):
        edits = np.concatenate([draws.edits[first:][:count] for first, count in d[["first_edit", "edits"]]])
        places = np.repeat(np.arange(len(d), dtype=np.int32), d["edits"]) * vocabulary + edits["token"]
        amounts = np.stack([edits["penalty"], edits["offset"]], 1)
        for start in range(0, len(edits), EDITS_AT_A_TIME):
            # An edit that comes twice in one pass writes the same value twice, so the last one pads.
            some = np.arange(start, start + EDITS_AT_A_TIME).clip(max=len(edits) - 1)
            edited = device.program(_edit, 1)(edited, *map(device.upload, (places[some], amounts[some])))
    if draws.masks:
        edited = device.program(_mask)(edited, device.upload(padded(draws.allowed(vocabulary), rows, True)))
    weights = device.program(_weigh)(edited, on_device)
    if ((d["temperature"] > 0) & ((d["top_k"] > 0) | (d["top_p"] < 1))).any():
        weights = device.program(_keep_heaviest)(weights, on_device)
    tokens, logprobs = device.program(_pick)(weights, logits, on_device).cpu().numpy()[:, : len(d)]
    return StepOutput(tokens.astype(int).tolist(), np.where(d["wants_logprob"], logprobs, 0).tolist())


def _finite(logits: Tensor) -> Tensor:
    return torch.where(logits.isnan(), 0, logits.float().clamp(-1e30, 1e30))


def _edit(logits: Tensor, places: Tensor, amounts: Tensor) -> Tensor:
    flat, (penalty, offset) = logits.view(-1), amounts.unbind(1)
    old = flat.index_select(0, places)
    flat.index_put_((places,), torch.where(old > 0, old / penalty, old * penalty) + offset)
    return logits


def _mask(logits: Tensor, allowed: Tensor) -> Tensor:
    return torch.where(allowed, logits, -torch.inf)


def _weigh(logits: Tensor, settings: Tensor) -> Tensor:
    """Relative to the likeliest token, which at temperature 0 is the only one."""
    temperature, below = settings[:, :1], logits - logits.amax(1, keepdim=True)
    return torch.where(temperature > 0, (below / temperature.clamp_min(1e-30)).exp(), (below == 0).float())


def _keep_heaviest(weights: Tensor, settings: Tensor) -> Tensor:
    top_k, top_p, vocabulary = settings[:, 1:2], settings[:, 2:3], weights.shape[1]
    heaviest = weights.sort(descending=True).values
    last = torch.where(top_k > 0, top_k.clamp_max(vocabulary), vocabulary).long() - 1
    floor = heaviest.gather(1, last)
    heaviest = torch.where(heaviest >= floor, heaviest, 0)
    running = heaviest.cumsum(1)
    needed = (running - heaviest < top_p * running[:, -1:]) | (top_p >= 1)
    floor = torch.maximum(floor, torch.where(needed, heaviest, 1).amin(1, keepdim=True))
    return torch.where(weights >= floor, weights, 0)


def _pick(weights: Tensor, logits: Tensor, settings: Tensor) -> Tensor:
    """[(token, log probability), rows]. float32 holds any token id exactly."""
    temperature, _, _, min_p, uniform = settings[:, :, None].unbind(1)
    weights = torch.where(weights >= min_p, weights, 0)
    running = weights.cumsum(1)
    # A parallel sum need not rise at every term, so a token must also have a weight of its own.
    passed = (running > torch.where(temperature > 0, uniform, 0) * running[:, -1:]) & (weights > 0)
    tokens = torch.where(passed, 2, weights).argmax(1, keepdim=True)
    return torch.cat([tokens.float(), logits.float().log_softmax(1).gather(1, tokens)], 1).T
