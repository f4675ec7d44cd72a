"""A gated short convolution."""

import torch
from torch import Tensor

from kvbaton.common.model.short_conv import ShortConv
from kvbaton.engine.kernels.interface import KvCache
from kvbaton.engine.kernels.specs import ConvolutionSpec
from kvbaton.engine.models.decoder import MixerBlock
from kvbaton.engine.models.weight_loader import LayerLoader, Norms
from kvbaton.engine.step import ForwardBatch


def load(spec: ShortConv, norms: Norms, loader: LayerLoader) -> MixerBlock:
    *inputs, output = spec.matrices(loader.shard.tp)
    channels = torch.tensor(output.columns).view(-1, spec.head_size)
    convolution = load_convolution(loader, "conv.conv", (spec.hidden, spec.taps), channels, spec.bias)
    in_proj = loader.linear(inputs, has_bias=spec.bias)
    add_out_proj = loader.row_parallel(output, norms.after, spec.bias)

    def forward(hidden: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        bcx = in_proj.project(hidden, norms.before, batch=batch)  # [rows, 3 * channels]
        return add_out_proj(hidden, cache.convolve(bcx, convolution, batch), batch)

    return forward


def load_convolution(
    loader: LayerLoader, name: str, shape: tuple[int, int], channels: Tensor, has_bias: bool
) -> ConvolutionSpec:
    """`shape` is all its channels and taps. `channels` are the rank's, as [heads, channels of a head]."""
    width, taps = shape
    weights = loader.small(f"{name}.weight", (width, 1, taps))[channels, 0]
    bias = loader.small(f"{name}.bias", (width,))[channels] if has_bias else torch.zeros(channels.shape)
    return ConvolutionSpec(*loader.shard.cache.locate(loader.index), weights.mT.contiguous(), bias)
