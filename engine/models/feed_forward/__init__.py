"""The feed-forward blocks. Each file loads and runs one kind of `FeedForward` of common/model/layers.py."""

from collections.abc import Callable
from typing import Any

from kvbaton.common.model.feed_forward import Dense, DenseAndRouted, Routed
from kvbaton.engine.models.decoder import FeedForwardBlock
from kvbaton.engine.models.feed_forward import dense, dense_and_routed, routed
from kvbaton.engine.models.weight_loader import LayerLoader, Norms

FEED_FORWARDS: dict[type, Callable[[Any, Norms, LayerLoader], FeedForwardBlock]] = {
    Dense: dense.load,
    Routed: routed.load,
    DenseAndRouted: dense_and_routed.load,
}
