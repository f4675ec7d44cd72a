"""A tiny gpt-oss as it is published, with its experts in MXFP4."""

import torch

from tests.support.quantized import random_mxfp4_stack, read_weights, write_copy


def write_mxfp4_experts(source, folder):
    """Returns that checkpoint, and one with the weights that it stands for."""
    stored, plain = read_weights(source), read_weights(source)
    torch.manual_seed(0)
    for name in [name for name, each in plain.items() if each.ndim == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"], stored[f"{name}_scales"], wide = random_mxfp4_stack(
            experts, outputs, inputs
        )
        plain[name] = wide.mT
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    return write_copy(source, folder / "quantized", stored, config), write_copy(
        source, folder / "plain", plain
    )
