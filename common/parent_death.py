"""`python parent_death.py PARENT COMMAND...` execs COMMAND so that the kernel kills it when PARENT dies.

It is run by its path and imports nothing of kvbaton, so it adds only milliseconds to a start.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def set_parent_death_signal(signum: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signum)


def die_with(parent: int) -> None:
    """From now on the kernel kills this process when `parent` dies. It exits at once if that has happened."""
    set_parent_death_signal(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def set_child_subreaper(enabled: bool) -> None:
    """While it is set, a descendant whose parent exits becomes a child of this process."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, int(enabled)):
        raise OSError(ctypes.get_errno(), "prctl")


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
