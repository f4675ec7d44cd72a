"""The feed-forward blocks: an MLP, and a mixture of them."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from kvbaton.common.model.matrices import (
    WHOLE,
    Channels,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
    whole_matrix,
)

GatedActivation = Literal["silu", "gelu_pytorch_tanh"]  # An MLP computes activation(gate) * up.
# With relu2 it has no gate, and computes relu(up) ** 2. With gpt-oss's swigluoai, both are clamped at
# SWIGLU_LIMIT, and it computes gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1).
Activation = Literal[GatedActivation, "relu2", "swigluoai"]
SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702  # the C and Triton kernels have these too


def is_gated(activation: Activation | None) -> bool:
    return activation not in (None, "relu2")


@dataclass(frozen=True)
class MlpNames:
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # without a gate, only the second
    down: str = "mlp.down_proj"

    @classmethod
    def within(cls, module: str, activation: Activation = "silu") -> Self:
        """The usual names."""
        gate, up, down = (f"{module}.{name}_proj" for name in ("gate", "up", "down"))
        return cls((gate, up) if is_gated(activation) else (up,), down)


MIXTRAL_EXPERT = MlpNames(
    ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"), "block_sparse_moe.experts.{}.w2"
)


@dataclass(frozen=True)
class Dense:
    hidden: int
    size: int  # the intermediate channels
    activation: Activation = "silu"
    names: MlpNames = MlpNames()

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """Any gate projection, and the up and down projections."""
        channels, names = Channels(self.size, tp.share(self.size)), self.names
        gate_up = column_parallel(names.gate_up, [channels] * len(names.gate_up), self.hidden)
        return [*gate_up, row_parallel(names.down, self.hidden, channels)]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters(self.matrices(tp))

    def expert_parameters(self, tp: TpRank) -> tuple[int, int]:
        return 0, 0

    def narrowed(self, tp: TpRank) -> Self:
        return replace(self, size=-(-self.size // tp.ranks))


@dataclass(frozen=True)
class SigmoidScores:
    """An expert's weight is the sigmoid of its logit. It is chosen by that plus a bias.

    The experts are in equal groups. Only the `top_groups` whose best two add up to most can be chosen from.
    """

    bias_name: str
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Latent:
    """The experts work on a projection of the input, and their sum is projected back. Each rank has both."""

    size: int
    into_name: str
    back_name: str


@dataclass(frozen=True)
class Routed:
    """A rank has a slice of every expert, or with expert parallelism some whole experts.

    Either way it routes every token, and the ranks' outputs add up to the block's.
    """

    hidden: int
    size: int  # the intermediate channels of each expert
    experts: int
    top_k: int
    router_name: str
    names: MlpNames  # `{}` is the expert's number. Names without it are of tensors that stack all experts.
    activation: Activation = "silu"
    renormalize: bool = True  # the weights of a token's experts are scaled to add up to 1
    scaling: float = 1.0  # and are then multiplied by this
    sigmoid: SigmoidScores | None = None  # None if the weights are a softmax of the router's logits
    latent: Latent | None = None
    shared: Dense | None = None  # an expert that every token uses
    shared_gate_name: str | None = None  # if that is weighted by the sigmoid of one more logit
    bias: bool = False  # in the router and in every expert
    interleaved: bool = False  # gpt-oss's stacks: gate and up alternate, and floats are [inputs, outputs]
    # Gemma's router has a norm of its own, and a factor for each expert. These name them.
    router_scale_names: tuple[str, str] | None = None

    @property
    def expert(self) -> Dense:
        return Dense(self.latent.size if self.latent else self.hidden, self.size, self.activation, self.names)

    @property
    def stacked_expert(self) -> Dense:
        """As transformers names them in memory. Some checkpoints have the experts in that form."""
        module, inputs = self.names.down.partition(".{}")[0], self.names.gate_up
        first = f"{module}.gate_up_proj" if is_gated(self.activation) else f"{module}.up_proj"
        return replace(self.expert, names=MlpNames((first,) * len(inputs), f"{module}.down_proj"))

    @property
    def router(self) -> MatrixSlice:
        return whole_matrix(self.router_name, self.experts, self.hidden)

    @property
    def shared_gate(self) -> list[MatrixSlice]:
        return [whole_matrix(self.shared_gate_name, 1, self.hidden)] if self.shared_gate_name else []

    @property
    def latent_matrices(self) -> list[MatrixSlice]:
        if not (latent := self.latent):
            return []
        into = whole_matrix(latent.into_name, latent.size, self.hidden)
        return [into, whole_matrix(latent.back_name, self.hidden, latent.size)]

    def local_experts(self, tp: TpRank) -> range:
        return tp.share(self.experts) if tp.expert_parallel else range(self.experts)

    def within_expert(self, tp: TpRank) -> TpRank:
        """Which slice the rank has of each of its experts."""
        return WHOLE if tp.expert_parallel else tp

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """No adapter may change the router or a routed expert."""
        return [*(self.shared.matrices(tp) if self.shared else ()), *self.shared_gate, *self.latent_matrices]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters([self.router, *self.matrices(tp)]) + self.expert_parameters(tp)[0]

    def expert_parameters(self, tp: TpRank) -> tuple[int, int]:
        each, count = self.expert.parameters(self.within_expert(tp)), len(self.local_experts(tp))
        return count * each, min(self.top_k, count) * each

    def narrowed(self, tp: TpRank) -> Self:
        """Its experts are in no groups, since their number may no longer divide evenly."""
        return replace(
            self,
            size=self.expert.narrowed(self.within_expert(tp)).size,
            experts=max(len(self.local_experts(tp._replace(rank=0))), self.top_k),
            sigmoid=self.sigmoid and SigmoidScores(self.sigmoid.bias_name),
            shared=self.shared and self.shared.narrowed(tp),
        )


@dataclass(frozen=True)
class DenseAndRouted:
    """Each takes the block's input with a norm of its own, and their normalised outputs are added."""

    dense: Dense
    routed: Routed
    after_dense_name: str  # these name the norms
    before_routed_name: str
    after_routed_name: str

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        return self.dense.matrices(tp) + self.routed.matrices(tp)

    def parameters(self, tp: TpRank) -> int:
        return self.dense.parameters(tp) + self.routed.parameters(tp)

    def expert_parameters(self, tp: TpRank) -> tuple[int, int]:
        return self.routed.expert_parameters(tp)

    def narrowed(self, tp: TpRank) -> Self:
        return replace(self, dense=self.dense.narrowed(tp), routed=self.routed.narrowed(tp))
