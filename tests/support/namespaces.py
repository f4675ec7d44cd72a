"""Linux namespaces of the tests' own, which need no privilege."""

import subprocess

import pytest

UNSHARE = ["unshare", "--user", "--map-root-user"]
OWN_PIDS = ["--pid", "--kill-child", "--mount-proc"]  # other processes' memory is then out of sight

needs_namespaces = pytest.mark.skipif(
    subprocess.run(
        ["sh", "-c", " ".join([*UNSHARE, *OWN_PIDS, "--net", "ip link"])], capture_output=True, check=False
    ).returncode
    != 0,
    reason="needs user namespaces, unshare and ip",
)
