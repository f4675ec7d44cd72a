"""A Ray cluster for one mesh alone: on loopback, behind a token, and contacting nobody."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from kvbaton.common.errors import KvbatonError
from kvbaton.common.settings import Settings
from kvbaton.engine.devices import host
from kvbaton.launch.child import stop
from kvbaton.launch.folder import private_folder
from kvbaton.launch.services import Service

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}


class HeadSettings(Settings):
    cpus: int


def require_ray() -> None:
    if find_spec("ray") is None:
        raise KvbatonError("Ray is not installed. Run: pip install 'ray>=2.52'")


def isolate(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """The variables for a cluster and its drivers alike, and those for the cluster alone."""
    # Without this file in its home, a head asks three clouds' metadata servers where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    shared = NO_REPORTS | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it to loopback
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = {"HOME": str(folder), "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface")}
    home["RAY_enable_worker_prestart"] = home["RAY_prestart_worker_first_driver"] = "0"  # one for each CPU
    return shared, home | {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local")}


@asynccontextmanager
async def private_ray(ranks: int) -> AsyncIterator[str]:
    """Yields its address. It has room for `ranks` and their successors, even if they must share cores."""
    with private_folder() as folder:
        shared, own = isolate(Path(folder))
        os.environ.update(shared)
        head = Service("Ray", "ray-head", HeadSettings(cpus=2 * max(len(host.usable_cores()), ranks)), own)
        try:
            yield await head.address()
        finally:
            await stop([head])
