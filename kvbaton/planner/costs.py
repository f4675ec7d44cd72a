"""What steps and transfers cost on some hardware."""

from dataclasses import dataclass, fields, replace
from typing import Literal, Self

from kvbaton.common.model.cache import CacheSpec
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.recurrent import Recurrent
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.devices.hardware import DeviceKind
from kvbaton.engine.sharding import Layout

ALL_REDUCE_SECONDS = 10e-6  # for the smallest, between devices of one host
TCP_BANDWIDTH = 1.5e9  # bytes of KV a second for each rank: two thirds of the figure in docs/benchmarks.md


def kv_share(config: ModelConfig, length: float) -> float:
    """Of the KV of so many tokens, the share that is within its layer's window, and so is still needed.

    Recurrent state is left out, since it does not grow with the tokens.
    """
    tokens = max(round(length), 1)
    whole = tokens * sum(part.whole.token_bytes(config.dtype) for part in config.cache.parts)
    return CacheSpec(config.cache.parts).bytes_needed(tokens, config.dtype) / whole


def recurrence_operations(config: ModelConfig) -> int:
    """For one token. A state's matrix is decayed, updated and read; the delta rule reads it twice."""
    mixers = (layer.mixer for layer in config.layers if isinstance(layer.mixer, Recurrent))
    return sum((7 if m.is_delta else 5) * m.value_heads * m.key_size * m.value_size for m in mixers)


@dataclass(frozen=True)
class StepCosts:
    """Seconds for each part of a step."""

    step: float = 0
    weights: float = 0  # to read those that every step needs. The tokens' arithmetic runs meanwhile.
    experts: float = 0  # to read them all
    token: float = 0
    all_reduce: float = 0  # for each token
    sample: float = 0  # for each stream: the LM head, and the read and write of any recurrent state
    kv_read: float = 0  # these two are for a token that is within every window
    attention_pair: float = 0

    def divided(self, parts: float) -> Self:
        return replace(self, **{each.name: getattr(self, each.name) / parts for each in fields(self)})


@dataclass(frozen=True)
class GroupCosts:
    """One group's steps."""

    costs: StepCosts
    expert_share: float  # of the experts, those that a token uses

    def seconds(self, size: StepSize, samples: float) -> float:
        c = self.costs
        weights = c.weights + c.experts * (1 - (1 - self.expert_share) ** size.tokens)
        matrices = max(weights, c.token * size.tokens) + c.all_reduce * size.tokens
        attention = c.kv_read * size.kv_reads + c.attention_pair * size.attention_pairs
        return c.step + matrices + attention + c.sample * samples


@dataclass(frozen=True)
class Platform:
    """The hardware to plan for."""

    source: Literal["host", "mesh", "estimate"]  # of the costs: one of two measurements, or a datasheet
    description: str
    kind: DeviceKind
    count: int  # the cores or devices that it has, which are the default budget
    memory: int  # bytes of one device, or for all groups on a host's CPUs
    unit: StepCosts  # the whole model on one core or device. More of them divide these costs.
    serial: StepCosts = StepCosts()  # its `step` and `sample` are added, and are not divided
    request: float = 0  # seconds that the gateway and the router add to a first token
    kv_bandwidth: float = TCP_BANDWIDTH
    link_bandwidth: float = 32e9  # bytes a second from a device to its stage. The default is PCIe 4's.

    def group_costs(self, config: ModelConfig, layout: Layout, cores: float = 1) -> GroupCosts:
        """For a group on `cores` of a CPU, or on a device for each rank."""
        tp, own = layout.tp, self.unit.divided(cores if self.kind == "cpu" else layout.tp)
        all_reduces = 2 * len(config.layers) if tp > 1 else 0
        sent = 2 * (tp - 1) / tp * config.hidden * 2  # bytes for a token, in a ring of 16-bit values
        kv_heads = min(part.stores.heads for part in config.cache.parts)
        own = replace(
            own,
            step=own.step + self.serial.step + all_reduces * ALL_REDUCE_SECONDS,
            sample=own.sample + self.serial.sample,
            all_reduce=all_reduces * sent / self.link_bandwidth,
            kv_read=own.kv_read * max(tp / kv_heads, 1),  # further ranks hold copies
        )
        in_experts, used = config.expert_parameters
        return GroupCosts(own, used / (in_experts or 1))
