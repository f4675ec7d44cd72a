"""Which matrices a quantization_config gives a format to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kvbaton.common.model.left_as_floats import as_loaded, is_listed

NO_MATCH, BY_CLASS, BY_PATTERN, BY_NAME = range(4)  # a closer match wins


@dataclass(frozen=True)
class Targets:
    names: frozenset[str] = frozenset()  # of matrices, or of modules that hold some
    patterns: tuple[str, ...] = ()  # regular expressions, each for the start of a name
    has_class: bool = True  # such as Linear, which is taken to mean every matrix

    @classmethod
    def of(cls, entries: Iterable[str]) -> Self:
        given = list(map(as_loaded, entries))
        patterns = tuple(each.removeprefix("re:") for each in given if each.startswith("re:"))
        names = frozenset(each for each in given if not each.startswith("re:"))
        return cls(names, patterns, not given or any(each[:1].isupper() for each in names))

    def match(self, module: str) -> int:
        parts = module.split(".")
        if any(".".join(parts[: end + 1]) in self.names for end in range(len(parts))):
            return BY_NAME
        if is_listed(self.patterns, module):
            return BY_PATTERN
        return BY_CLASS if self.has_class else NO_MATCH
