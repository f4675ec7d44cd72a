"""The one log line of each request. docs/monitoring.md lists its fields.

A gateway writes the line of an HTTP request, and a router that of any other caller's gRPC call.
"""

import hashlib
import logging
import re
from dataclasses import dataclass, field

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.log_format import Fields, Value
from kvbaton.common.service import log
from kvbaton.protos.v1.router_pb2 import Progress, Timings

PHASES = tuple(Timings.DESCRIPTOR.fields_by_name)
GATEWAY_HEADER = "kvbaton-gateway"  # relay.proto says what it does
MAX_ID_LENGTH = 128  # characters of an id, a route or a field's name; the rest is cut off
MAX_REASON_LENGTH = 300
MAX_LISTED_SERVICES = 16
# What `excerpt` has put into a message, which may lack its closing quote, and the name of a caller's tool.
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1?|(?<=^The tool )\S+""", re.DOTALL)
# What introduces a library's or a template's own words about a request, or a path in the request's schema.
_DETAILS = re.compile(r"(: |(?<=a constraint) at ).*", re.DOTALL)


@dataclass
class RequestLine:
    id: str
    route: str
    caller_id: str = ""  # the caller's X-Request-Id
    key: str = ""  # the API key's name
    status: int = 200  # HTTP's, also for a gRPC call
    outcome: str = "finished"
    reason: str = ""
    param: str = ""
    progress: list[Progress] = field(default_factory=list)  # of each prompt that a router accepted

    def set_error(self, error: KvbatonError) -> None:
        self.status, self.reason, self.param = error.code.http_status, reason_of(error), error.param or ""
        self.outcome = (
            "cancelled" if error.code is Code.CANCELLED else "failed" if self.progress else "refused"
        )

    def set_disconnected(self) -> None:
        self.status, self.outcome, self.reason = 499, "disconnected", "The connection closed before the end."

    def write(self, seconds: float, level: int = logging.INFO) -> None:
        """A line of the default level is a warning if the fault is the server's."""
        level = logging.WARNING if level == logging.INFO and self.status >= 500 else level
        if log.isEnabledFor(level):
            log.log(level, Fields("request", self._values(seconds)))

    def slowest(self) -> Progress | None:
        """The prompt whose phases stand for the request's."""
        return max(self.progress, key=lambda each: total_seconds(each.timings), default=None)

    def _values(self, seconds: float) -> dict[str, Value]:
        values: dict[str, Value] = {
            "id": self.id[:MAX_ID_LENGTH],
            "caller_id": self.caller_id[:MAX_ID_LENGTH],
            "key": self.key,
            "route": self.route[:MAX_ID_LENGTH],
            "status": self.status,
            "outcome": self.outcome,
            "reason": self.reason[:MAX_REASON_LENGTH],
            "param": self.param[:MAX_ID_LENGTH],
            "total_ms": round(1000 * seconds, 1),
        }
        if slowest := self.slowest():
            values |= {f"{phase}_ms": round(1000 * getattr(slowest.timings, phase), 1) for phase in PHASES}
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "recoveries"):
                values[name] = sum(getattr(each, name) for each in self.progress)
            for name in ("groups", "lost"):
                ids = dict.fromkeys(id for each in self.progress for id in getattr(each, name))
                values[name] = list(ids)[:MAX_LISTED_SERVICES]
        return {name: value for name, value in values.items() if value not in ("", [])}


def total_seconds(timings: Timings) -> float:
    return float(sum(getattr(timings, phase) for phase in PHASES))


def reason_of(error: KvbatonError) -> str:
    """The error's message, without the parts that may quote the request."""
    text = _QUOTED.sub("...", error.message)
    if error.code is not Code.INVALID_ARGUMENT:
        return text
    start = len(head) if text.startswith(head := f"{error.param}: ") else 0
    return text[:start] + _DETAILS.sub(".", text[start:])


def gateway_proof(mesh_token: str | None) -> str:
    """The value of GATEWAY_HEADER."""
    return hashlib.sha256(f"gateway {mesh_token or ''}".encode()).hexdigest()
