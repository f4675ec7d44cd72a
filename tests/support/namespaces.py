"""Unprivileged Linux namespaces for tests."""

import subprocess

import pytest

UNSHARE = ["unshare", "--user", "--map-root-user"]
OWN_PIDS = ["--pid", "--kill-child", "--mount-proc"]  # a PID namespace hides other processes' memory

needs_namespaces = pytest.mark.skipif(
    subprocess.run(
        ["sh", "-c", " ".join([*UNSHARE, *OWN_PIDS, "--net", "ip link"])], capture_output=True, check=False
    ).returncode
    != 0,
    reason="needs user namespaces, unshare and ip",
)
