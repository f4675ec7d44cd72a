"""What each back end can do. It needs no torch, so `doctor` and sizing can read it without a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvbaton.common.model.config import Feature
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.devices import tpu
from kvbaton.engine.devices.hardware import DeviceKind
from kvbaton.engine.kernels.native.variants import built_variants


@dataclass(frozen=True)
class Capabilities:
    """The defaults are those of plain torch on an accelerator."""

    formats: tuple[str, ...] = ()  # its 8-bit and 4-bit values of --quantization and --kv-dtype
    has_float16: bool = True
    # The weights of a quantized checkpoint that it multiplies as they are stored. It widens any others.
    keeps_integers: bool = False
    keeps_reordered_experts: bool = False  # integers in GPTQ's activation order, in a mixture of experts
    keeps_minifloats: bool = False  # MXFP4, NVFP4 and FP8
    packing: float = 1.0  # multiplies the size of quantized weights, for its layout's padding
    routes_experts: bool = False  # or else it computes every expert for every token
    lacks: tuple[Feature, ...] = ("latent attention", "KV of several shapes")  # so it refuses such models
    batch_invariant: bool = False  # a row's result does not depend on the rest of its step
    shares_host: bool = False  # a host's ranks share their weights and cores, and all-reduce in memory

    # The (heads, head size) that it stores for (heads, head size, bytes of a value).
    padded_kv_shape: Callable[[int, int, int], tuple[int, int]] = lambda heads, size, _: (heads, size)
    # Raises if a step cannot address (sequences, context, block size).
    check_page_table: Callable[[int, int, int], None] = lambda *_: None

    # The defaults of settings
    kv_memory_fraction: float = 0.85
    max_batch_tokens: int = 2048
    draft_quantization: str = "none"
    max_pool_bytes: int | None = None


STATIC = Capabilities()
# The fraction is lower on CPUs, since other processes need the host's memory too.
TORCH = Capabilities(formats=("fp8",), lacks=(), kv_memory_fraction=0.5, max_batch_tokens=256)
NATIVE = replace(
    TORCH,
    formats=("int8", "int4", "w8a8", "w4a8", "fp8"),
    keeps_integers=True,
    keeps_reordered_experts=True,
    keeps_minifloats=True,
    routes_experts=True,
    batch_invariant=True,
    shares_host=True,
    draft_quantization="int8",
)
CUDA = Capabilities(
    formats=("int8", "int4", "fp8"),
    keeps_integers=True,
    keeps_minifloats=True,
    packing=1.06,
    routes_experts=True,
    lacks=(),
)
TPU = Capabilities(
    lacks=(*STATIC.lacks, "attention sinks"),
    has_float16=False,
    padded_kv_shape=tpu.padded_kv_shape,
    check_page_table=tpu.check_page_table,
)
# Its whole pool is resident at once.
XLA_ON_CPU = replace(TORCH, formats=(), lacks=STATIC.lacks, max_pool_bytes=256 << 20)

_BY_DEVICE = {"cuda": CUDA, "xla": TPU, "npu": STATIC}
_BY_NAME = {"native": NATIVE, "torch": TORCH, "triton": CUDA, "xla": TPU}


def capabilities_for(kind: DeviceKind, settings: EngineSettings) -> Capabilities:
    """Of the back end that these settings will open. `kind` is `cpu` for XLA's CPU device."""
    if kind != "cpu":
        return _BY_DEVICE[kind]
    if settings.device == "xla":
        return XLA_ON_CPU
    is_native = settings.device in ("auto", "cpu") and settings.kernels != "torch" and built_variants()
    return NATIVE if is_native else TORCH


def capabilities_of(backend_name: str) -> Capabilities:
    """Of an open back end. A rank reports its name as `kernels`."""
    return _BY_NAME.get(backend_name.partition(" ")[0], STATIC)
