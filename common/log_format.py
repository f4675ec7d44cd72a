"""The two formats of the log. In both, a value that a caller chose cannot end its line or start a field."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
Value = str | int | float | list[str]
_BARE = re.compile(r"[A-Za-z0-9_.:/@,-]+")


@dataclass(frozen=True)
class Fields:
    """A log message with named values. They are `name=value` in text, and keys of their own in JSON."""

    message: str
    values: Mapping[str, Value]

    def __str__(self) -> str:
        return " ".join([self.message, *(f"{name}={_as_text(value)}" for name, value in self.values.items())])


def _as_text(value: Value) -> str:
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if _BARE.fullmatch(text) else json.dumps(text)


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        fields = record.msg if isinstance(record.msg, Fields) else Fields(record.getMessage(), {})
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "service": self._service,
            "level": record.levelname.lower(),
            "message": fields.message,
            **fields.values,
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def formatter_for(service: str, format: LogFormat) -> logging.Formatter:
    if format == "json":
        return _JsonFormatter(service)
    return logging.Formatter(f"%(asctime)s {service} %(levelname)s %(message)s", "%H:%M:%S")
