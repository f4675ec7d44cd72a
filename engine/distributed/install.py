"""What must be the same in a group's process and in all its ranks."""

import os
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from kvbaton.engine.kernels.native.abi import built_variants

PACKAGE = Path(__file__).parents[2]  # not resolved: in a checkout its folders are links


def describe_install() -> dict[str, str]:
    versions = {"version": "kvbaton", "torch": "torch"}
    return {part: metadata.version(name) for part, name in versions.items()} | {
        "package path": str(PACKAGE),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "built kernels": " ".join(built_variants()) or "none",
    }


def set_variables(variables: Mapping[str, str | None]) -> None:
    """A rank's, before it imports torch. None unsets one."""
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or an installed runtime can fail that import
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def mismatch(who: str, theirs: Mapping[str, str], whose: str, ours: Mapping[str, str]) -> str | None:
    """One line on the parts that both describe."""
    differing = [part for part in ours if theirs.get(part, ours[part]) != ours[part]]
    if not differing:
        return None
    listed = "; ".join(f"{part} is {theirs[part]}, not {ours[part]}" for part in differing)
    fix = "Pass --kernels with a variant that every node runs" if differing == ["kernels"] else None
    return f"{who} differs from {whose}: {listed}. {fix or 'Give every node the same install and model'}."
