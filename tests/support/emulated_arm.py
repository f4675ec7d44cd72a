"""The Arm builds of the kernels, cross-compiled and run under qemu, behind a stand-in for cffi's library.

With EMULATE_ARM=1 they are the tests' native variants, in place of this CPU's. Python and torch still run
natively, and each call into the library goes to arm_guest.c. That shows results, but neither speed nor Arm's
weaker order of memory accesses. The weights that ranks share cannot be tested, as the guest would map them.
"""

import ctypes
import gc
import hashlib
import os
import runpy
import struct
import subprocess
import threading
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np

from kvbaton.engine.kernels.native import library, variants
from kvbaton.engine.kernels.native.library import ffi

ROOT = Path(__file__).parents[2]
# The oldest CPU of qemu's that each can run on, so that an instruction from a later one would fail.
CPUS = {"neon_bf16": "max,sve=off", "neon_dotprod": "neoverse-n1", "neon": "cortex-a72"}
PAGE, MAX_ARGUMENTS = 4096, 12  # as in arm_guest.c


def emulate():
    """Makes `library.load` open these variants too, and returns them."""
    own, open_own = variants.usable_variants()[0], ffi.dlopen
    choose, path_of = library.choose_kernels, library.library_path
    library.choose_kernels = lambda wanted: wanted if wanted in CPUS else choose(wanted)
    library.library_path = lambda variant: variant if variant in CPUS else path_of(variant)
    ffi.dlopen = lambda path, flags: (
        EmulatedLibrary(_guest(path), open_own(path_of(own), flags))
        if path in CPUS
        else open_own(path, flags)
    )
    return list(CPUS)


class EmulatedLibrary:
    def __init__(self, guest, own):
        """`own` is a build for this CPU, which gives the header's constants and the functions' types."""
        self._guest, self._own = guest, own

    def __addressof__(self, name):
        return ffi.cast("kernel *", self._guest.ask(name, None))

    def __getattr__(self, name):
        value = getattr(self._own, name)
        return value if isinstance(value, int) else partial(self._call, name, ffi.typeof(value))

    def _call(self, name, signature, *arguments):
        values = [
            ffi.new(ffi.getctype(type.item, "[]"), each) if isinstance(each, list | tuple) else each
            for type, each in zip(signature.args, arguments, strict=True)
        ]
        result = self._guest.ask(name, [int(ffi.cast("int64_t", each)) for each in values])
        if signature.result.kind == "void":
            return None
        result = ffi.cast(signature.result, result)
        return result if signature.result.kind == "pointer" else int(result)


class _Guest:
    _lock = threading.Lock()  # one for all guests, as it also guards the garbage collector's switch

    def __init__(self, command):
        with open("/proc/self/mem", "rb") as memory:
            for _ in range(50):
                self._process = subprocess.Popen(
                    [*command, str(memory.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pass_fds=[memory.fileno()],
                )
                self.ask("pool_open", None)  # it has started
                if _are_apart(os.getpid(), self._process.pid):
                    return
                self._process.communicate()
        raise RuntimeError("qemu's addresses stay near ours. Turn address space randomization on.")

    def ask(self, symbol, arguments):
        """Calls a function, or with no list of arguments gives the symbol's address."""
        padded = [*(arguments or ()), *[0] * (MAX_ARGUMENTS - len(arguments or ()))]
        with self._lock:
            gc.disable()  # a collected back end would close its pool in the middle of this exchange
            try:
                request = struct.pack(
                    f"64sq{MAX_ARGUMENTS}q", symbol.encode(), arguments is not None, *padded
                )
                os.write(self._process.stdin.fileno(), request)
                while address := int(self._read(8).view(np.int64)[0]):
                    before, after = self._read(2 * PAGE).reshape(2, PAGE)
                    page = np.frombuffer((ctypes.c_char * PAGE).from_address(address), np.uint8)
                    np.copyto(page, after, where=before != after)
                return int(self._read(8).view(np.int64)[0])
            finally:
                gc.enable()

    def _read(self, size):
        if len(data := self._process.stdout.read(size)) < size:
            raise RuntimeError(f"The emulated kernels ended with status {self._process.wait()}.")
        return np.frombuffer(data, np.uint8)


def _are_apart(*processes):
    """The guest would not fault at an address that qemu uses itself. Both processes need room to grow."""
    ours, theirs = (
        np.array(
            [
                int(line.split("-")[0], 16)
                for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
                if "[stack]" not in line and "[v" not in line
            ]
        )
        for pid in processes
    )
    return abs(ours[:, None] - theirs).min() > 64 << 30


@cache
def _guest(variant):
    with mock.patch("setuptools.setup"):
        setup = runpy.run_path(str(ROOT / "setup.py"))
    flags = [*setup["FLAGS"], *setup["BY_MACHINE"]["aarch64"][variant], "-shared", "-fPIC"]
    kernels = _compile(variant, flags, sorted((ROOT / setup["SOURCES"]).glob("*.[ch]")))
    program = _compile("guest", setup["FLAGS"], [Path(__file__).with_name("arm_guest.c")])
    return _Guest(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", CPUS[variant], program, kernels])


def _compile(name, flags, files):
    """The result is kept until the flags or the files change."""
    digest = hashlib.sha256(repr([flags, *map(Path.read_bytes, files)]).encode()).hexdigest()[:16]
    if not (result := ROOT / "build/arm" / f"{name}-{digest}").exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        sources, partial_result = [each for each in files if each.suffix == ".c"], f"{result}.{os.getpid()}"
        command = ["aarch64-linux-gnu-gcc", *flags, "-Werror", *sources, "-lm", "-o", partial_result]
        subprocess.run(command, check=True)
        os.rename(partial_result, result)
    return result
