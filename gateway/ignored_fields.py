"""Counts the unknown fields that requests have, and logs each name once."""

from prometheus_client import CollectorRegistry, Counter

from kvbaton.common.errors import excerpt
from kvbaton.common.service import log

MAX_LOGGED_NAMES = 256


class IgnoredFields:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._count = Counter("kvbaton_ignored_fields", "Unknown fields that were ignored", registry=registry)
        self._logged: set[str] = set()

    def report(self, names: set[str]) -> None:
        self._count.inc(len(names))
        if new := sorted(names - self._logged)[: MAX_LOGGED_NAMES - len(self._logged)]:
            self._logged.update(new)
            log.warning("Ignoring unknown fields of a request: %s", ", ".join(map(excerpt, new)))
