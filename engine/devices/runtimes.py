"""Checks that the packages for a kind of device are installed, without importing them."""

from collections.abc import Callable
from importlib import metadata

from kvbaton.engine.devices.hardware import DeviceKind

XLA_SERIES = "2.9"  # torch_xla's latest release series
INSTALL_CUDA = "pip install --force-reinstall torch triton"
CUDA_LIBRARIES = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")  # a CUDA build of torch brings one


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def runtime_problem(
    kind: DeviceKind, on_device: bool, version_of: Callable[[str], str | None] = installed
) -> str | None:
    """An error message with the install command, or None. `on_device` is false for XLA's CPU device."""
    torch = version_of("torch") or ""

    def package_problem(package: str, series: str | None = None) -> str | None:
        if (version := version_of(package)) is None:
            return f"{package} is not installed"
        if series and not _series(version) == _series(torch) == series:
            return f"{package} {version} does not go with torch {torch}"
        return None

    if kind == "cuda":
        cause = f"torch {torch} is a CPU build" if "+cpu" in torch else package_problem("triton")
        command = INSTALL_CUDA
    elif kind == "xla":
        cause = package_problem("torch_xla", XLA_SERIES) or (
            (package_problem("libtpu") or package_problem("jax")) if on_device else None
        )
        extras = "[tpu,pallas]" if on_device else ""
        command = f"pip install 'torch=={XLA_SERIES}.0' 'torch_xla{extras}=={XLA_SERIES}.0'"
    elif kind == "npu":
        if "+cpu" not in torch and any(map(version_of, CUDA_LIBRARIES)):
            cause = f"torch {torch} is a CUDA build, beside which torch_npu does not load"
            return device_error_message(kind, cause, "Install torch's CPU build, as pytorch.org describes")
        cause = package_problem("torch_npu", _series(torch))
        command = f"pip install 'torch_npu=={_series(torch)}.*'"
    else:
        return None
    return cause and device_error_message(kind, cause, f"Run `{command}`")


def device_error_message(kind: DeviceKind, cause: str, fix: str) -> str:
    return f"The {kind} device cannot serve: {cause}. {fix}, or pass --device cpu."


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])
