"""Whether the packages that a kind of device needs are installed. Nothing is imported to find out."""

from collections.abc import Callable
from importlib import metadata

from kvbaton.engine.devices.hardware import Kind

XLA_SERIES = "2.9"  # torch_xla's last
INSTALL_CUDA = "pip install --force-reinstall torch triton"


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def runtime_problem(
    kind: Kind, on_device: bool, version_of: Callable[[str], str | None] = installed
) -> str | None:
    """`on_device` is false for XLA's CPU device."""
    torch = version_of("torch") or ""

    def lacking(package: str, series: str | None = None) -> str | None:
        if (version := version_of(package)) is None:
            return f"{package} is not installed"
        if series and not _series(version) == _series(torch) == series:
            return f"{package} {version} does not go with torch {torch}"
        return None

    if kind == "cuda":
        cause = f"torch {torch} is a CPU build" if "+cpu" in torch else lacking("triton")
        command = INSTALL_CUDA
    elif kind == "xla":
        cause = lacking("torch_xla", XLA_SERIES) or (
            (lacking("libtpu") or lacking("jax")) if on_device else None
        )
        extras = "[tpu,pallas]" if on_device else ""
        command = f"pip install 'torch=={XLA_SERIES}.0' 'torch_xla{extras}=={XLA_SERIES}.0'"
    elif kind == "npu":
        cause, command = lacking("torch_npu", _series(torch)), f"pip install 'torch_npu=={_series(torch)}.*'"
    else:
        return None
    return cause and cannot_serve(kind, cause, f"Run `{command}`")


def cannot_serve(kind: Kind, cause: str, fix: str) -> str:
    return f"The {kind} device cannot serve: {cause}. {fix}, or pass --device cpu."


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])
