"""Keeps the core table in step with a mesh's groups. So a resize moves cores without restarting a group."""

from collections.abc import Sequence

from kvbaton.engine.devices.core_shares import CoreClaim, rights_of
from kvbaton.engine.devices.core_table import MAX_RANKS, CoreTable, format_rows
from kvbaton.launch.reconcile import GroupSpec


class CoreRights:
    def __init__(self, cpus: Sequence[int], numa_nodes: Sequence[int]) -> None:
        self._table, self._segment = CoreTable.create(cpus, numa_nodes)
        self._numa_nodes = numa_nodes
        self._rows: dict[int, list[int]] = {}  # by group number, one for each rank

    def update(self, specs: Sequence[GroupSpec]) -> None:
        """`specs` are all the groups that run, or are about to start."""
        reserved = {core for spec in specs if not spec.lends for share in spec.core_shares for core in share}
        specs = [spec for spec in specs if spec.lends]
        self._rows = {spec.number: self._rows.get(spec.number, []) for spec in specs}
        taken = {row for rows in self._rows.values() for row in rows}
        free = (row for row in range(MAX_RANKS) if row not in taken)
        claims, rows = [], []
        for spec in specs:
            self._rows[spec.number] = self._rows[spec.number] or [next(free) for _ in spec.core_shares]
            rows += self._rows[spec.number]
            for index, share in enumerate(spec.core_shares):
                stage = spec.number, index // spec.settings.tp
                claims.append(CoreClaim(share, stage, spec.role == "prefill"))
        for row, rights in zip(rows, rights_of(claims, self._numa_nodes, reserved), strict=True):
            self._table.rights[row] = rights

    def setting_for(self, spec: GroupSpec) -> str | None:
        """Its `FromLauncher.core_table`, after an `update` that included it."""
        return format_rows(self._segment, self._rows.get(spec.number, [])) or None
