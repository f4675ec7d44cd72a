"""A layer's specification: a mixer, which moves information between tokens, and a feed-forward block.

A new kind of either is a frozen dataclass like those here, which joins `Mixer` or `FeedForward`, and a file
in engine/models/mixers/ or feed_forward/ that loads and runs it, listed in that folder's __init__.py. If it
needs a new kernel, that is a method in engine/kernels/interface.py and in each back end.

Tensor names are relative to the layer. Each kind has:

    matrices(tp)           a rank's slices of the matrices that an adapter may change
    parameters(tp)         how many weights a rank has, without norms and biases

A mixer also has:

    heads, local_heads(tp)  what it is split by, and a rank's share
    cache, cache_heads(tp)  the K and V or the state that it stores, and a rank's share of its heads
    queries_per_kv(tp)      the most query heads that read one KV head, for attention's kernels
    pair_operations         its arithmetic for one query and one earlier token, for the planner
    rope, window            None if it has none; they decide how far YaRN extends the context
    rope_table              the table of rotations that it needs, or None
    source_layer            an earlier layer whose KV or chosen tokens it uses, or None. They share a stage.

And a feed-forward block has:

    narrowed(tp)           a whole block that is as large as the largest share among the stage's ranks
    expert_parameters(tp)  the weights in all its experts, and in those that one token uses
"""

from dataclasses import KW_ONLY, dataclass

from kvbaton.common.model.absent import Absent
from kvbaton.common.model.attention import Attention
from kvbaton.common.model.feed_forward import Dense, DenseAndRouted, Routed
from kvbaton.common.model.latent_attention import LatentAttention
from kvbaton.common.model.matrices import MatrixSlice, TpRank
from kvbaton.common.model.per_layer_input import PerLayerInput
from kvbaton.common.model.recurrent import GatedDeltaNet, Mamba2
from kvbaton.common.model.short_conv import ShortConv

Mixer = Attention | LatentAttention | GatedDeltaNet | Mamba2 | ShortConv | Absent
FeedForward = Dense | Routed | DenseAndRouted | Absent


@dataclass(frozen=True)
class NormNames:
    before: str
    after: str | None = None  # if the block's output is normalised before it is added to the residual


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    feed_forward: FeedForward
    mixer_norms: NormNames = NormNames("input_layernorm")
    feed_forward_norms: NormNames = NormNames("post_attention_layernorm")
    _: KW_ONLY
    per_layer_input: PerLayerInput | None = None
    scalar_name: str | None = None  # of a number that multiplies the layer's output

    @property
    def mixture(self) -> Routed | None:
        block = self.feed_forward
        return (
            block.routed
            if isinstance(block, DenseAndRouted)
            else block
            if isinstance(block, Routed)
            else None
        )

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        last = self.per_layer_input.matrices if self.per_layer_input else []
        return self.mixer.matrices(tp) + self.feed_forward.matrices(tp) + last

    def parameters(self, tp: TpRank) -> int:
        last = self.per_layer_input.parameters if self.per_layer_input else 0
        return self.mixer.parameters(tp) + self.feed_forward.parameters(tp) + last
