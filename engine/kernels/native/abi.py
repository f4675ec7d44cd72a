"""The ctypes mirror of csrc/kernels.h, and the choice among the builds for each instruction set."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec

from kvbaton.common.errors import KvbatonError, one_of
from kvbaton.engine.devices import host

SLAB_SLOTS = 512  # PAGE_TOKENS * SLAB_PAGES
COUNTER_BYTES = 128
GROUP_PLANES = 4
ADAPTER_TILE_ROWS = 30  # whole register tiles, within one of AMX's
NOT_BUILT = (
    "The native kernels were not built, so plain torch serves: it is several times slower, and a seed's "
    "tokens may vary with the load. Install a C compiler and reinstall kvbaton."
)

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
# Fastest first, with the CPU flags that each needs.
VARIANTS = {
    "amx": _AVX512 | {"avx512_bf16", "avx512_vnni", "amx_tile", "amx_bf16"},
    "avx512_bf16": _AVX512 | {"avx512_bf16", "avx512_vnni"},
    "avx512_vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": set(),
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CBatch(Structure):
    _fields_ = _fields(c_void_p, "row_starts start_positions table_starts block_tables adapter_tiles")
    _fields_ += _fields(c_int64, "chunks table_entries num_adapter_tiles block_size urgent has_prompt")


class CCall(Structure):
    _fields_ = _fields(c_void_p, "kernel arguments")


class CSegment(Structure):
    _fields_ = (("calls", c_void_p), *_fields(c_int64, "count rows"))


class CMatrix(Structure):
    _fields_ = _fields(c_void_p, "weights bias scales group_params order input_scales")
    _fields_ += _fields(c_int64, "type inputs outputs gated gelu plane_bytes")
    _fields_ += _fields(c_int64, "bits group_size activation_bits padded_inputs param_type")


class CAdapter(Structure):
    _fields_ = (("a", CMatrix), ("b", CMatrix))


class CLora(Structure):
    _fields_ = (*_fields(c_void_p, "adapters buffer"), ("width", c_int64))


class LinearArguments(Structure):
    _fields_ = (
        ("matrix", CMatrix),
        *_fields(c_void_p, "x norm operand out"),
        ("accumulate", c_int64),
        ("eps", c_double),
        ("lora", CLora),
    )


class CRouting(Structure):
    _fields_ = _fields(c_void_p, "logits weights places rows blocks") + _fields(
        c_int64, "experts top_k renormalize"
    )


class ExpertArguments(Structure):
    _fields_ = (
        ("routing", CRouting),
        ("linear", LinearArguments),
        ("matrices", c_void_p),
        *_fields(c_int64, "gathers operand_width"),
    )


class CombineArguments(Structure):
    _fields_ = (
        ("routing", CRouting),
        *_fields(c_void_p, "results out"),
        *_fields(c_int64, "width accumulate"),
    )


class LookupArguments(Structure):
    _fields_ = (("matrix", CMatrix), *_fields(c_void_p, "tokens out"))


class CopyRowsArguments(Structure):
    _fields_ = (*_fields(c_void_p, "source indices out"), ("width", c_int64))


class ScaleArguments(Structure):
    _fields_ = (
        *_fields(c_void_p, "x norm out"),
        *_fields(c_int64, "width accumulate"),
        *_fields(c_double, "factor eps"),
    )


class CKvCache(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "type layers heads head_size"))


class AttentionArguments(Structure):
    _fields_ = (
        ("cache", CKvCache),
        *_fields(c_void_p, "qkv out head_starts cos_sin q_norm k_norm"),
        *_fields(c_int64, "table layer window"),
        ("eps", c_double),
    )


class SampleArguments(Structure):
    _fields_ = (
        *_fields(c_void_p, "logits params adjustments tokens logprobs masks"),
        ("vocabulary", c_int64),
    )


class AllReduceArguments(Structure):
    _fields_ = _fields(c_void_p, "counters buffers part residual") + _fields(
        c_int64, "rank ranks buffer_floats width"
    )


_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "pool_open": (c_void_p, [c_int, c_void_p, c_void_p, c_void_p, c_int]),
    "pool_close": (None, [c_void_p]),
    "pool_run": (c_int, [c_void_p, POINTER(CSegment), c_int64, POINTER(CBatch), c_void_p, c_int64]),
    "prefault": (None, [c_void_p, c_int64]),
    "map_shared": (c_void_p, [c_int, c_int64]),
    "unmap_shared": (None, [c_void_p, c_int64]),
    "use_huge_pages": (None, [c_void_p, c_int64]),
    "make_read_only": (None, [c_void_p, c_int64]),
    "panel_columns": (c_int, []),
    "weight_planes": (c_int, []),
    "word_depth": (c_int, [c_int]),
    "operand_floats": (c_int64, [POINTER(CMatrix)]),
    "quantize_groups": (None, [c_void_p, c_int64, c_int64, c_int, c_void_p, c_void_p, c_void_p]),
    "linear_scratch_bytes": (c_int64, []),
    "attention_scratch_bytes": (c_int64, [c_int64, c_int64]),
    "sample_scratch_bytes": (c_int64, [c_int64]),
    "kv_copy": (None, [POINTER(CKvCache), c_void_p, c_int, c_void_p, *[c_int64] * 5]),
}

LINEAR = ("prepare_operand", "multiply")
EXPERT_LINEAR = ("prepare_pairs", "multiply_pairs")
ATTENTION = ("rotate_and_store", "attend")
ALL_REDUCE = ("publish_part", "wait_for_parts", "add_up_parts")


def _path(variant: str) -> str | None:
    spec = find_spec(f"{__package__}._{variant}")
    return spec.origin if spec else None


def built_variants() -> list[str]:
    return [variant for variant in VARIANTS if _path(variant)]


def request_amx() -> bool:
    """Linux kills a process that uses AMX without asking first. Old kernels and some sandboxes refuse."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def usable_variants() -> list[str]:
    """The variants that were built and that this CPU can run, fastest first."""
    flags = set(host.cpu_field("flags").split())
    usable = [variant for variant in built_variants() if VARIANTS[variant] <= flags]
    if "amx" in usable and not request_amx():
        usable.remove("amx")
    # From Sapphire Rapids on, Intel's BF16 instruction does half as much a second as its float32 one.
    if "avx512_fp16" in flags and host.cpu_field("vendor_id") == "GenuineIntel":
        usable.sort(key=lambda variant: (not variant.startswith(("amx", "avx512")), variant == "avx512_bf16"))
    return usable


def choose_kernels(wanted: str) -> str:
    """Resolves a --kernels setting to a variant that runs on this host, or to `torch`."""
    usable = [*usable_variants(), "torch"]
    if wanted not in ("auto", *usable):
        raise KvbatonError(
            f"--kernels {wanted} was not built or cannot run on this CPU. Use {one_of(usable)}."
        )
    return usable[0] if wanted == "auto" else wanted


@cache
def load(variant: str) -> ctypes.CDLL:
    library = ctypes.CDLL(_path(choose_kernels(variant)))  # which gets this process the right to use AMX
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def kernel_addresses(variant: str) -> dict[str, int]:
    names = (
        "lookup",
        "copy_rows",
        "scale_rows",
        "sample",
        "route",
        "combine",
        *LINEAR,
        *EXPERT_LINEAR,
        *ATTENTION,
        *ALL_REDUCE,
    )
    return {name: ctypes.addressof(c_int.in_dll(load(variant), name)) for name in names}
