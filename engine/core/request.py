"""A request as the engine holds it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from kvbaton.common.tracing import UNTRACED, Span
from kvbaton.engine.core.kv_sources import FromDisk, FromHandOff, FromPeer, KvSource
from kvbaton.protos.v1.types_pb2 import Sampling


@dataclass(eq=False)
class EngineRequest:
    """What one `AddRequest` of worker.proto asks for. All of its choices share this."""

    attempt_id: int
    prompt: list[int]
    sampling: Sampling  # validated by the router, with every default filled in
    key: str = ""  # the same for every attempt of a request
    epoch: int = 0
    span: Span = UNTRACED
    tenant: str = ""
    adapter_id: int = 0  # as in a step: from 1, or 0 for the base model
    adapter_digest: str = ""
    history_length: int = 0  # of a chat: the prompt's tokens up to the end of its last message
    kv_sources: list[KvSource] = field(default_factory=list)

    # The scheduler keeps these current.
    num_cached_tokens: int | None = None  # found in this group's pool; None until it first gets blocks
    num_preemptions: int = 0

    @property
    def is_handed_off(self) -> bool:
        return FromHandOff() in self.kv_sources

    @property
    def prefix_sources(self) -> list[FromPeer | FromDisk]:
        return [source for source in self.kv_sources if not isinstance(source, FromHandOff)]

    @property
    def num_prefix_tokens(self) -> int:
        return max((source.tokens for source in self.prefix_sources), default=0)

    @property
    def awaits_look_up(self) -> bool:
        return any(source.is_pending for source in self.prefix_sources)

    @cached_property
    def grammar(self) -> str:
        """Kept here because each read of a message's field copies the text."""
        return self.sampling.grammar

    @cached_property
    def needs_last_token(self) -> bool:
        """Whether the scheduler must know a token before it can ask for the next one."""
        s = self.sampling
        return bool(self.grammar or s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1)

    @cached_property
    def parent(self) -> Hashable:
        """Equal for all that counts as one request in fair scheduling."""
        batch = self.sampling.batch_id
        return (self.tenant, batch, "" if batch else self.key or self)
