"""The C library's builds, one for each instruction set, and the choice among them."""

import ctypes
from importlib.util import find_spec

from kvbaton.common.errors import KvbatonError, one_of
from kvbaton.engine.devices import host

NOT_BUILT = (
    "The native kernels were not built, so plain torch serves: it is several times slower, and a seed's "
    "tokens may vary with the load. Install a C compiler and reinstall kvbaton."
)

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_DOTPROD = {"asimd", "asimddp", "asimdrdm", "atomics"}  # the last two come with Armv8.2
_APPLE = "0x61"
# Fastest first, with the CPU flags that each needs.
VARIANTS = {
    "amx": _AVX512 | {"avx512_bf16", "avx512_vnni", "amx_tile", "amx_bf16"},
    "avx512_bf16": _AVX512 | {"avx512_bf16", "avx512_vnni"},
    "avx512_vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon_bf16": _DOTPROD | {"bf16"},
    "neon_dotprod": _DOTPROD,
    "neon": {"asimd"},
    "portable": set(),
}


def library_path(variant: str) -> str:
    spec = find_spec(f"{__package__}._{variant}")
    if not (spec and spec.origin):
        raise KvbatonError("The native kernels were not built. Install a C compiler and reinstall kvbaton.")
    return spec.origin


def built_variants() -> list[str]:
    return [variant for variant in VARIANTS if find_spec(f"{__package__}._{variant}")]


def request_amx() -> bool:
    """Linux kills a process that uses AMX without asking first. Old kernels and some sandboxes refuse."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def usable_variants() -> list[str]:
    """The variants that were built and that this CPU can run, fastest first."""
    flags = host.cpu_flags()
    usable = [variant for variant in built_variants() if VARIANTS[variant] <= flags]
    if "amx" in usable and not request_amx():
        usable.remove("amx")
    # From Sapphire Rapids on, Intel's BF16 instruction does half as much a second as its float32 one.
    if "avx512_fp16" in flags and host.cpu_field("vendor_id") == "GenuineIntel":
        usable.sort(key=lambda variant: (not variant.startswith(("amx", "avx512")), variant == "avx512_bf16"))
    # So does Apple's, in published measurements of the M2 and M4.
    if host.cpu_field("CPU implementer") == _APPLE:
        usable.sort(key=lambda variant: (variant == "portable", variant == "neon_bf16"))
    return usable


def choose_kernels(wanted: str) -> str:
    """Resolves a --kernels setting to a variant that runs on this host, or to `torch`."""
    usable = [*usable_variants(), "torch"]
    if wanted not in ("auto", *usable):
        raise KvbatonError(
            f"--kernels {wanted} was not built or cannot run on this CPU. Use {one_of(usable)}."
        )
    return usable[0] if wanted == "auto" else wanted
