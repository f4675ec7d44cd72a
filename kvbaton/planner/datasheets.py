"""Estimates a GPU's costs from its published bandwidth and arithmetic. No GPU has confirmed them."""

from dataclasses import dataclass

from kvbaton.common.model.config import ModelConfig
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.planning.sizing import rank_needs
from kvbaton.planner.costs import Platform, StepCosts, recurrence_operations

# The shares of the published figures that kernels are assumed to reach.
BANDWIDTH_SHARE, MATRIX_SHARE, ATTENTION_SHARE = 0.8, 0.6, 0.4
RECURRENCE_SHARE = 0.03  # it is in float32, without the tensor cores
LAYER_SECONDS = 25e-6  # between a layer's kernels
PYTHON = StepCosts(step=0.5e-3, sample=20e-6)  # to schedule and report a step
REQUEST_SECONDS = 0.005


@dataclass(frozen=True)
class Datasheet:
    name: str
    memory: float  # GB
    bandwidth: float  # GB/s
    tflops: float  # in bfloat16, without sparsity
    link: float = 32  # GB/s in one direction, to the host's other GPUs


# The SXM versions, where there are several.
GPUS = {
    "a100": Datasheet("A100", 80, 2039, 312, 300),
    "h100": Datasheet("H100", 80, 3350, 989, 450),
    "h200": Datasheet("H200", 141, 4800, 989, 450),
    "l4": Datasheet("L4", 24, 300, 121),
    "l40s": Datasheet("L40S", 48, 864, 362),
}


def estimate(gpu: Datasheet, config: ModelConfig, settings: EngineSettings) -> Platform:
    c, (needs,) = config, rank_needs(config, settings, "cuda")
    bandwidth, flops = BANDWIDTH_SHARE * gpu.bandwidth * 1e9, gpu.tflops * 1e12
    # These are numbers of parameters.
    lm_head, (experts, used_experts) = c.vocabulary * c.hidden, c.expert_parameters
    layers = c.layer_parameters - experts
    weight_seconds = needs.weights[0] / c.parameters / bandwidth
    unit = StepCosts(
        weights=(layers + lm_head) * weight_seconds,
        experts=experts * weight_seconds,
        token=(2 * (layers + used_experts) / MATRIX_SHARE + recurrence_operations(c) / RECURRENCE_SHARE)
        / flops,
        sample=2 * lm_head / (MATRIX_SHARE * flops) + 2 * needs.state / bandwidth,
        kv_read=needs.block / settings.block_size / bandwidth,
        attention_pair=c.pair_operations / (ATTENTION_SHARE * flops),
    )
    return Platform(
        source="estimate",
        description=f"{gpu.name}, {gpu.memory:g} GB, {gpu.bandwidth:,g} GB/s, {gpu.tflops:,g} TFLOP/s",
        kind="cuda",
        count=8,
        memory=int(gpu.memory * 1e9),
        unit=unit,
        serial=StepCosts(step=PYTHON.step + len(c.layers) * LAYER_SECONDS, sample=PYTHON.sample),
        request=REQUEST_SECONDS,
        link_bandwidth=gpu.link * 1e9,
    )
