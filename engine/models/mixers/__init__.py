"""The mixers. Each file loads and runs one kind of `Mixer` of common/model/layers.py."""

from collections.abc import Callable
from typing import Any

from kvbaton.common.model.attention import Attention
from kvbaton.common.model.latent_attention import LatentAttention
from kvbaton.common.model.recurrent import GatedDeltaNet, Mamba2
from kvbaton.common.model.short_conv import ShortConv
from kvbaton.engine.models.decoder import MixerBlock
from kvbaton.engine.models.mixers import attention, latent_attention, recurrent, short_conv
from kvbaton.engine.models.weight_loader import LayerLoader, Norms

MIXERS: dict[type, Callable[[Any, Norms, LayerLoader], MixerBlock]] = {
    Attention: attention.load,
    LatentAttention: latent_attention.load,
    GatedDeltaNet: recurrent.load,
    Mamba2: recurrent.load,
    ShortConv: short_conv.load,
}
