"""Divides one choice into blocks of reasoning, text and tool calls, as Responses and Messages show it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kvbaton.client.messages import Event, ToolCall
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.protocol.base import Json, JsonView

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None  # its first delta, which has the id and the name
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class BlockFormatter(ABC):
    """Turns the client's events into an API's events. A reply that is not streamed drops those."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last_event: Event | None = None

    def add(self, event: Event) -> Iterator[Json]:
        pieces: list[tuple[Kind, str, ToolCall | None]] = [("reasoning", event.reasoning, None)]
        pieces += [("call", call.arguments, None) for call in event.tool_calls if not call.id]
        pieces += [("text", event.text, None)]
        pieces += [("call", call.arguments, call) for call in event.tool_calls if call.id]
        for kind, text, new_call in pieces:
            if new_call or (text and not (self.blocks and self.blocks[-1].kind == kind)):
                yield from self._open(kind, new_call)
            if text:
                self.blocks[-1].parts.append(text)
                yield self.delta(self.blocks[-1], text)
        if event.usage:
            if all(block.kind == "reasoning" for block in self.blocks) and event.finish_reason == "stop":
                yield from self._open("text", None)  # an empty answer
            self.last_event = event
            yield from self.closed(self.blocks[-1]) if self.blocks else ()

    def _open(self, kind: Kind, call: ToolCall | None) -> Iterator[Json]:
        yield from self.closed(self.blocks[-1]) if self.blocks else ()
        self.blocks.append(Block(kind, len(self.blocks), call))
        yield from self.opened(self.blocks[-1])

    @abstractmethod
    def start(self, prompt_tokens: int) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    async def finish(self) -> tuple[JsonView, list[Json]]:
        """The whole reply, and a stream's last events."""

    @abstractmethod
    def failed(self, error: KvbatonError) -> list[JsonView]:
        """The last events of a stream that has failed."""
