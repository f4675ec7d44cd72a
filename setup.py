"""Builds the CPU kernels: one plain shared library for each instruction set.

They link neither torch nor Python. Each is optional: with a missing or old compiler that variant is skipped,
and the install still succeeds.
"""

import copy
import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = "kvbaton/engine/kernels/native/csrc"
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-wrapv"]
FLAGS += ["-fno-math-errno", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
BF16 = [*VNNI, "-mavx512bf16"]
AMX = [*BF16, "-mamx-tile", "-mamx-bf16"]
# GCC's first scheduling pass would start a tile's loads so early that its sums no longer fit the registers.
NEON = ["-DUSE_NEON", "-fno-schedule-insns"]
BY_MACHINE = {
    "x86_64": {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": BF16, "amx": AMX},
    "aarch64": {
        "neon": [*NEON, "-march=armv8-a"],
        "neon_dotprod": [*NEON, "-march=armv8.2-a+dotprod"],
        "neon_bf16": [*NEON, "-march=armv8.2-a+dotprod+bf16"],
    },
}
VARIANTS: dict[str, list[str]] = {"portable": [], **BY_MACHINE.get(platform.machine(), {})}


class ParallelBuild(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = True

    def build_extension(self, ext: Extension) -> None:
        """The variants have the same sources, so each needs a folder of its own for its object files."""
        own = copy.copy(self)
        own.build_temp = f"{self.build_temp}/{ext.name}"
        build_ext.build_extension(own, ext)


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            f"kvbaton.engine.kernels.native._{name}",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,
        )
        for name, flags in VARIANTS.items()
    ],
)
