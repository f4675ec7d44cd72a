"""Functions that tests run in a real sandbox. Its processes import this module, so it imports little."""

import ctypes
import os
import time
from pathlib import Path

from kvbaton.common.errors import KvbatonError
from kvbaton.common.grammars import Grammars


def pid(_):
    return os.getpid()


def append(items, item):
    items.append(item)
    return items


def segfault(_):
    ctypes.string_at(0)


def spin(_, seconds, started=None):
    """Uses CPU time. Returns its niceness."""
    if started:
        Path(started).write_text(str(os.getpid()))
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    return os.nice(0)


def allocate(_, size):
    return len(bytearray(size))


def refuse(_):
    raise KvbatonError("No.", param="field")


def divide_by_zero(_):
    return 1 / 0


class FaultyGrammars(Grammars):
    """A grammar's text decides how it misbehaves."""

    def matcher(self, grammar):
        if "crash" in grammar:
            segfault(self)
        if "heavy" in grammar:
            spin(self, 0.1)
        if "slow" in grammar:
            time.sleep(600)
        return super().matcher(grammar)
