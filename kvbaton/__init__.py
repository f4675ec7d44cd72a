"""kvbaton serves large language models as a gRPC mesh. These names are its Python interface."""

from kvbaton.client.aio import AsyncClient
from kvbaton.client.blocking import Client
from kvbaton.client.messages import Choice, Completion, Echo, Event, Token, ToolCall, Usage
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.version import VERSION

__version__ = VERSION
__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "Code",
    "Completion",
    "Echo",
    "Event",
    "KvbatonError",
    "Token",
    "ToolCall",
    "Usage",
]
