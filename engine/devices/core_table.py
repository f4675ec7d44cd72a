"""The table through which the groups of one `kvbaton serve` lend each other idle cores.

It is in shared memory. The launcher writes each rank's rights to the cores, and the ranks' threads take and
release the cores' leases. kernels/native/csrc/cores.h has the rules for those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.devices.core_shares import Right
from kvbaton.kvtransfer.segment import SharedSegment, map_segment
from kvbaton.protos.v1.transfer_pb2 import Segment

MAX_RANKS = 10_000
UNPINNED = -1  # in place of a CPU's number
_LEASE_BYTES = 64
_BYTES_PER_CORE = _LEASE_BYTES + 2 * 4 + MAX_RANKS


class CoreTable:
    def __init__(self, memory: memoryview) -> None:
        cores = len(memory) // _BYTES_PER_CORE
        ends = [cores * _LEASE_BYTES, cores * (_LEASE_BYTES + 2 * 4)]
        self.leases, header, rights = np.split(np.frombuffer(memory, np.uint8), ends)
        self.cpus, self.numa_nodes = header.view(np.int32).reshape(2, cores)
        self.rights = rights.reshape(MAX_RANKS, cores)  # a row for each rank

    @classmethod
    def create(cls, cpus: Sequence[int], numa_nodes: Sequence[int]) -> tuple["CoreTable", SharedSegment]:
        segment = SharedSegment(len(cpus) * _BYTES_PER_CORE)
        table = cls(segment.memory)
        table.cpus[:], table.numa_nodes[:] = cpus, numa_nodes
        return table, segment


@dataclass(frozen=True)
class RankCores:
    """One rank's part of a table."""

    table: CoreTable
    row: int

    @classmethod
    def unshared(cls, cpus: Sequence[int]) -> "RankCores":
        """For a rank that neither lends nor borrows."""
        table, segment = CoreTable.create(cpus, [0] * len(cpus))
        segment.close()
        table.rights[0] = Right.OWNED
        return cls(table, 0)

    @property
    def rights(self) -> NDArray[np.uint8]:
        row: NDArray[np.uint8] = self.table.rights[self.row]
        return row

    @property
    def num_owned(self) -> int:
        return int(np.sum(self.rights == Right.OWNED))

    @property
    def nearby_cpus(self) -> set[int]:
        """Those on the NUMA nodes of its own cores. It is empty if threads are not pinned."""
        nodes = self.table.numa_nodes
        return set(self.table.cpus[np.isin(nodes, nodes[self.rights == Right.OWNED])].tolist()) - {UNPINNED}


def format_rows(segment: SharedSegment, rows: Sequence[int]) -> str:
    """The `FromLauncher.core_table` of a group whose ranks have these rows."""
    return ",".join(f"{segment.description.SerializeToString().hex()}:{row}" for row in rows)


def table_id(setting: str | None) -> str:
    """A short name for the table in a `FromLauncher.core_table`."""
    return sha256(setting.partition(":")[0].encode()).hexdigest()[:8] if setting else ""


def open_rows(setting: str | None) -> list[RankCores]:
    ranks = []
    for segment, row in (each.split(":") for each in setting.split(",")) if setting else ():
        if (memory := map_segment(Segment.FromString(bytes.fromhex(segment)))) is None:
            raise KvbatonError("The core table of `kvbaton serve` cannot be opened. Start `serve` again.")
        ranks.append(RankCores(CoreTable(memory), int(row)))
    return ranks
