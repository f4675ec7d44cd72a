"""Reads the times of a trace, which are dates or bare numbers in some unit."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from kvbaton.common.errors import excerpt

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_DATE = TypeAdapter(datetime)
_UNIT_NAMES = {
    1: "s sec secs seconds",
    10**3: "ms msec millis milliseconds",
    10**6: "us µs μs usec micros microseconds",
    10**9: "ns nsec nanos nanoseconds",
}
# How many of its unit make a second, by the letters of a time's column or key. None if it names no unit.
TIME_NAMES: dict[str, int | None] = {"timestamp": None} | {
    f"timestamp{name}": per_second for per_second, names in _UNIT_NAMES.items() for name in names.split()
}
_EPOCH_START, _EPOCH_END = 10**9, 4 * 10**9  # the Unix times of 2001 and 2096
_MAX_NUMBER = 10**24
_MIN_MEAN_GAP = 10  # ms; fractions that are closer together than this may well be seconds
_NAME_THE_UNIT = "Rename it to timestamp_s, timestamp_ms, timestamp_us or timestamp_ns"


class Time(NamedTuple):
    value: Decimal
    per_second: int | None  # None for a bare number whose unit is not named
    is_date: bool = False


def parse_time(fields: Mapping[str, object]) -> Time:
    """`fields` are one request's, by the letters of their names."""
    if len(names := fields.keys() & TIME_NAMES) != 1:
        raise ValueError(f"timestamp: It must be given once, not {len(names)} times")
    text = str(fields[name := names.pop()]).strip()
    if _NUMBER.fullmatch(text):
        if not 0 <= Decimal(text) < _MAX_NUMBER:
            raise ValueError(f"timestamp: {excerpt(text)} is negative or too large")
        return Time(Decimal(text), TIME_NAMES[name])
    try:
        date = _DATE.validate_python(text)
    except ValidationError:
        raise ValueError(f"timestamp: {excerpt(text)} is not a number such as 1.5, or an ISO date") from None
    return Time(Decimal(str(date.replace(tzinfo=date.tzinfo or UTC).timestamp())), 1, is_date=True)


def seconds_from_start(times: dict[int, Time], is_mooncake: bool) -> list[float]:
    """`times` are by line number. Raises ValueError, with a line, if their unit is in doubt."""
    first_line, first = next(iter(times.items()))
    for line, time in times.items():
        if (time.per_second, time.is_date) != (first.per_second, first.is_date):
            raise ValueError(f"line {line}: Its time has another form than line {first_line}'s. Use one form")
    values = {line: time.value for line, time in times.items()}
    per_second, start = first.per_second or _implied_unit(values, is_mooncake), min(values.values())
    return [float((value - start) / per_second) for value in values.values()]


def _implied_unit(values: dict[int, Decimal], is_mooncake: bool) -> int:
    """Unix times show their unit by their size. Others have one only in Mooncake's format: milliseconds."""
    low, high = min(values.values()), max(values.values())
    for per_second in _UNIT_NAMES:
        if _EPOCH_START * per_second <= low and high < _EPOCH_END * per_second:
            return per_second
    if low == high:
        return 1  # any unit gives the same result
    has_fractions = any(value != int(value) for value in values.values())
    may_be_seconds = has_fractions and high - low < _MIN_MEAN_GAP * (len(values) - 1)
    if is_mooncake and high < _EPOCH_START and not may_be_seconds:
        return 1000
    line = max(values, key=values.__getitem__)
    raise ValueError(f"line {line}: The unit of the timestamp {high} is not clear. {_NAME_THE_UNIT}")
