"""Who has made a call, as its metadata says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    tenant: str
    request_id: str = ""  # its own `x-request-id`, for the log
    wants_progress: bool = False  # it says that it is a gateway
    writes_log: bool = False  # it has proved that, so the router leaves the request's line to it
