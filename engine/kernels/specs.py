"""The values that the kernels of interface.py take: a layer's parameters, and a cache's or step's shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.common.model.cache import StateLayout
from kvbaton.engine.kernels.weights import Weights


@dataclass(frozen=True)
class RmsNorm:
    """RMS normalisation."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    """The parameters of one layer's attention, apart from its projections."""

    layer: int  # its place within a page of the KV cache
    head_starts: tuple[int, ...]  # [KV heads + 1] each KV head's first query head
    cos_sin: Tensor  # [positions, (cos, sin), head size / 2]
    window: int | None  # the sliding window in tokens; None for full attention
    q_norm: RmsNorm | None = None
    k_norm: RmsNorm | None = None
    table: int = 0  # which of a batch's block tables names its pages
    sinks: Tensor | None = None  # float32 [query heads]: a further logit in each one's softmax
    v_norm: bool = False  # V is normalised with no weights, and with the eps of `q_norm`
    stores: bool = True  # or else `qkv` has only Q, and an earlier layer has stored K and V in this place


@dataclass(frozen=True, eq=False)
class CachedVector:
    """Some channels of what a layer with latent attention stores for a token. The last ones are rotated."""

    table: int  # these two are as in `AttentionSpec`
    layer: int
    channels: range
    cos_sin: Tensor  # [positions, (cos, sin), rotated channels / 2]
    norm: RmsNorm  # of as many of the first channels as it has weights, before the rotation
    bias: Tensor | None = None  # With it, the norm is a LayerNorm.

    @property
    def rotated(self) -> int:
        return 2 * self.cos_sin.shape[2]


@dataclass(frozen=True, eq=False)
class ConvolutionSpec:
    """One recurrent layer's causal convolution, and where that layer's state is. Tensors are float32.

    A head's state ends with the convolution's last inputs, as [taps - 1, channels] with the oldest first.
    """

    group: int  # of a state's pages, as in `StateLayout`
    layer: int  # its place within those pages
    weights: Tensor  # [heads, taps, channels of a head]
    bias: Tensor  # [heads, channels of a head]


@dataclass(frozen=True, eq=False)
class RecurrenceSpec:
    """The parameters of one layer of common/model/recurrent.py, apart from its projections and its norm.

    A head is a value head. Its state begins with its matrix, as [key size, value size].
    """

    convolution: ConvolutionSpec  # A head's channels are its q, k and v.
    key_size: int
    key_heads: Tensor  # int32 [heads]: each one's key head, from 0
    decay: Tensor  # [heads], negative
    step_bias: Tensor  # [heads]
    step_limits: tuple[float, float]
    skip: Tensor | None  # [heads]: Mamba-2 adds so much of v to the output. None for the delta rule.
    first_head: int  # Of the `num_squares` heads whose sums of squares it returns, its own begin here.
    num_squares: int

    @property
    def value_size(self) -> int:
        return self.convolution.bias.shape[1] - 2 * self.key_size


@dataclass(frozen=True, eq=False)
class HeadNorm:
    """RMS normalisation over groups of adjacent heads, some of which another rank may have."""

    norm: RmsNorm  # with a weight for each channel of the rank's heads
    head_size: int
    group_heads: int
    first_head: int  # as in `RecurrenceSpec`

    @property
    def constants(self) -> tuple[float, int, int, int]:
        return self.norm.eps, self.head_size, self.group_heads, self.first_head


@dataclass(frozen=True, eq=False)
class QkNorm:
    """RMS normalisation of a token's queries as one vector, and of its keys as another.

    The numbers count channels. Other ranks may have some of the heads.
    """

    norm: RmsNorm  # with a weight for each channel of the rank's queries, and then of its keys
    queries: int
    keys: int
    copied_keys: int  # its first keys, which an earlier rank also has, and adds to the mean
    all_queries: int
    all_keys: int

    @property
    def constants(self) -> tuple[int, int, int, int, int]:
        return self.queries, self.keys, self.copied_keys, self.all_queries, self.all_keys


@dataclass(frozen=True)
class RouterSpec:
    """How a mixture of experts picks each token's experts, as in common/model/feed_forward.py."""

    norm: RmsNorm  # applied to the input of the router and of the experts
    weights: Tensor  # [experts, hidden size]; never quantized
    top_k: int
    renormalize: bool  # the chosen experts' scores are scaled to add up to 1
    scaling: float = 1.0
    bias: Tensor | None = None  # float32 [experts], for `SigmoidScores`; None for a softmax
    groups: int = 1
    top_groups: int = 1
    first_expert: int = 0  # of the consecutive ones that this rank has. The others add nothing to its output.
    logit_bias: Tensor | None = None  # float32 [experts]
    expert_scales: Tensor | None = None  # float32 [experts]: a last factor in each one's weight
    own_norm: RmsNorm | None = None  # for the router's input, in place of `norm`

    @property
    def constants(self) -> tuple[int, bool, float, int, int, int]:
        return self.top_k, self.renormalize, self.scaling, self.groups, self.top_groups, self.first_expert


class ExpertWeights(NamedTuple):
    gate_up: Sequence[Weights]  # as for `Backend.activated_matrix`
    down: Weights
    gate_up_bias: Tensor | None = None  # float32: the gate's, and then the up projection's
    down_bias: Tensor | None = None  # All of a mixture's experts have the same kinds of bias.


class LoraWeights(NamedTuple):
    """An adapter adds b @ a to a matrix's weights."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]; for a gated matrix, the gate's outputs and then the up projection's


class PageShape(NamedTuple):
    """What a page holds for each of its slots. A slot is the place of one token."""

    layers: int
    heads: int  # KV heads
    head_size: int
    planes: int = 2  # K and V, or one latent
    queries_per_kv: int = 1  # the largest number of query heads that share a KV head

    @property
    def layer_values(self) -> int:
        return self.planes * self.heads * self.head_size


@dataclass(frozen=True)
class CacheShape:
    # For each of a batch's block tables that its layers use; a batch may have more. A page of the pool has
    # the shape of the table that names it.
    pages: tuple[PageShape, ...]
    slots: int
    dtype: torch.dtype
    block_size: int = 16
    state: StateLayout | None = None  # if any of its layers is recurrent. A free page may then hold any bits.

    @property
    def tables(self) -> int:
        return len(self.pages)

    @property
    def has_one_shape(self) -> bool:
        return len({(page.layers, page.heads, page.head_size, page.planes) for page in self.pages}) == 1

    @property
    def slot_values(self) -> int:
        return max(page.layers * page.layer_values for page in self.pages)


@dataclass(frozen=True)
class StepLimits:
    """Upper bounds on the size of a step."""

    rows: int
    samples: int
    sequences: int
    max_model_len: int  # tokens in a sequence


@dataclass(frozen=True)
class WarmupShape:
    """The shape of a step to run before serving, so that no request waits for compilation."""

    rows: int
    has_prefill: bool  # False for a decode-only step
    samples: int
    is_greedy: bool = False  # or else its samples use every other path of a sampler
