"""`python parent_death.py PARENT COMMAND...` becomes COMMAND, which the kernel kills when PARENT dies.

It is run by its path and imports nothing of kvbaton, so it adds only milliseconds to a start.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def on_parents_death(number: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


if __name__ == "__main__":
    on_parents_death(signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):  # else it died before the tie was made
        os.execv(sys.argv[2], sys.argv[2:])
