"""The results of the checks, and a description of the host for a bug report."""

import platform
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import kvbaton
from kvbaton.common.errors import first_cause
from kvbaton.engine.devices.hardware import Hardware
from kvbaton.engine.devices.runtimes import installed

FORMAT_VERSION = 1
PACKAGES = ("torch", "triton", "torch_xla", "libtpu", "jax", "torch_npu", "numpy", "grpcio")


class Skipped(Exception):
    """The check does not apply to this host."""


class Mismatch(Exception):
    """The device's result differs from the reference's."""


@dataclass(frozen=True)
class Result:
    check: str
    status: Literal["passed", "FAILED", "skipped"]
    detail: str
    traceback: str = ""


@dataclass
class Report:
    hardware: Hardware
    on_result: Callable[[Result], object]
    results: list[Result] = field(default_factory=list)

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.status == "FAILED"]

    def run(self, name: str, check: Callable[[], str]) -> bool:
        """`check` returns what it found, or raises. Returns whether it passed."""
        try:
            result = Result(name, "passed", check())
        except Skipped as reason:
            result = Result(name, "skipped", str(reason))
        except Exception as error:
            cause = first_cause(error)
            detail = str(cause) if isinstance(cause, Mismatch) else f"{type(cause).__name__}: {cause}"
            result = Result(name, "FAILED", detail.partition("\n")[0], traceback.format_exc())
        self.results.append(result)
        self.on_result(result)
        return result.status == "passed"

    def as_json(self) -> dict[str, Any]:
        """It leaves out the names and ids of the host and its devices."""
        found = self.hardware.accelerators
        versions = {"kvbaton": kvbaton.__version__, "Python": platform.python_version()}
        return {
            "version": FORMAT_VERSION,
            "platform": platform.platform(),
            "packages": versions | {name: version for name in PACKAGES if (version := installed(name))},
            "cpu": asdict(self.hardware.cpu),
            "accelerators": found and {"kind": found.kind, "model": found.model, "count": len(found.devices)},
            "results": list(map(asdict, self.results)),
        }
