"""A Ray cluster for one mesh. It listens on loopback, requires a token and makes no outside connections."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.devices import host
from kvbaton.launch.child_process import stop
from kvbaton.launch.private_folder import private_folder
from kvbaton.launch.service_process import ServiceProcess

NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}


def require_ray() -> None:
    if find_spec("ray") is None:
        raise KvbatonError("Ray is not installed. Run: pip install 'ray>=2.61'")


def isolated_environments(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Returns two sets of variables: those for both the cluster and its drivers, and those for the
    cluster."""
    # Without this file in its home directory, a Ray head queries three cloud providers' metadata servers.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    shared = NO_USAGE_STATS | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = {"HOME": str(folder), "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface")}
    # Otherwise Ray starts an idle worker process for each CPU.
    home["RAY_enable_worker_prestart"] = home["RAY_prestart_worker_first_driver"] = "0"
    home["RAY_worker_niceness"] = "0"  # by default a rank would yield to every other process of the host
    return shared, home | {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local")}


@asynccontextmanager
async def private_ray(ranks: int) -> AsyncIterator[str]:
    """Yields the cluster's address.

    It declares enough CPUs for `ranks` ranks and for their replacements during an update, even if they then
    have to share cores.
    """
    with private_folder() as folder:
        shared, cluster_only = isolated_environments(Path(folder))
        os.environ.update(shared)
        cpus = 2 * max(len(host.usable_cores()), ranks)
        head = ServiceProcess.spawn("Ray", ["ray-head", f"--cpus={cpus}"], cluster_only)
        try:
            yield await head.address()
        finally:
            await stop([head])
