"""Checks that a group's process and its ranks have the same install, and sets a rank's environment."""

import gc
import importlib
import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from kvbaton.common.version import VERSION
from kvbaton.engine.kernels.native.variants import built_variants

PACKAGE = Path(__file__).parents[2]  # not resolved, because in a checkout its folders are symlinks


def describe_install() -> dict[str, str]:
    return {
        "version": VERSION,
        "torch": metadata.version("torch"),
        "package path": str(PACKAGE),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "built kernels": " ".join(built_variants()) or "none",
    }


def set_variables(variables: Mapping[str, str | None]) -> None:
    """Sets a rank's environment variables; None unsets one. Call it before a device is opened."""
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or a broken device plugin can fail `import torch`
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def mismatch(who: str, theirs: Mapping[str, str], whose: str, ours: Mapping[str, str]) -> str | None:
    """A one-line error if the two descriptions differ in a key that both have, or else None."""
    differing = [part for part in ours if theirs.get(part, ours[part]) != ours[part]]
    if not differing:
        return None
    listed = "; ".join(f"{part} is {theirs[part]}, not {ours[part]}" for part in differing)
    fix = "Pass --kernels with a variant that every node runs" if differing == ["kernels"] else None
    return f"{who} differs from {whose}: {listed}. {fix or 'Give every node the same install and model'}."


def import_torch() -> None:
    """Call after `set_variables`. With the garbage collector paused, the import takes a third less time."""
    gc.disable()
    try:
        importlib.import_module("torch")
        gc.freeze()
    finally:
        gc.enable()
