"""How a checkpoint's matrices are split over the ranks of a stage. Nothing has to divide evenly."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


def split_range(count: int, parts: int, index: int) -> range:
    """Part `index` of range(count) split into `parts`. The first parts take the remainder."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


class Channels(NamedTuple):
    """The side of a matrix that is split."""

    width: int  # in the whole model
    local: range  # those of one rank

    @classmethod
    def of_heads(cls, heads: int, local: range, head_size: int) -> "Channels":
        return cls(heads * head_size, range(local.start * head_size, local.stop * head_size))


class TpRank(NamedTuple):
    """One of a stage's tensor-parallel ranks."""

    rank: int
    ranks: int
    expert_parallel: bool = False  # it holds whole experts, and not a slice of each

    def share(self, count: int) -> range:
        return split_range(count, self.ranks, self.rank)


WHOLE = TpRank(0, 1)  # a rank that has everything


class GroupedHeads(NamedTuple):
    """Heads in equal groups. Those of a group share something, such as their keys."""

    heads: int
    groups: int

    @property
    def group_size(self) -> int:
        return self.heads // self.groups

    def local_heads(self, tp: TpRank) -> range:
        """Split between groups if every rank can have one, so that nothing shared is stored twice."""
        if tp.ranks > self.groups:
            return tp.share(self.heads)
        groups = tp.share(self.groups)
        return range(groups.start * self.group_size, groups.stop * self.group_size)

    def local_groups(self, tp: TpRank) -> range:
        """Those of the rank's heads. A neighbouring rank may have heads of the same group."""
        local = self.local_heads(tp)
        return range(local[0] // self.group_size, local[-1] // self.group_size + 1)


class MatrixSlice(NamedTuple):
    """A rank's part of one of the checkpoint's matrices."""

    module: str  # the name of its tensors, without the last part
    shape: tuple[int, int]  # the whole matrix's outputs and inputs
    rows: range
    columns: range


def column_parallel(names: Sequence[str], outputs: Sequence[Channels], inputs: int) -> list[MatrixSlice]:
    """Projections that are split by their outputs. Those with one name are stored as one matrix, in order."""
    widths, rows = dict.fromkeys(names, 0), []
    for name, (width, local) in zip(names, outputs, strict=True):
        rows.append(range(widths[name] + local.start, widths[name] + local.stop))
        widths[name] += width
    return [
        MatrixSlice(name, (widths[name], inputs), each, range(inputs))
        for name, each in zip(names, rows, strict=True)
    ]


def row_parallel(name: str, outputs: int, inputs: Channels) -> MatrixSlice:
    """A projection that is split by its inputs, so that the ranks' products add up to its output."""
    return MatrixSlice(name, (outputs, inputs.width), range(outputs), inputs.local)


def whole_matrix(name: str, outputs: int, inputs: int) -> MatrixSlice:
    """A projection of which every rank has a copy."""
    return MatrixSlice(name, (outputs, inputs), range(outputs), range(inputs))


def count_parameters(matrices: Iterable[MatrixSlice]) -> int:
    return sum(len(each.rows) * len(each.columns) for each in matrices)
