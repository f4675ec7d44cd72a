"""A sequence: a job's prompt, the tokens made so far, and how much of them the cache holds."""

from dataclasses import dataclass, field

from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.job import Job


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    job: Job
    # The choices to sample. A prompt stands for all of them until their first tokens part them.
    choices: list[int]
    tokens: list[int]
    incoming: bool = False  # its KV is on its way from another group, so it is not computed here
    probation: int = 0  # tokens still to be sampled in steps of its own, since it may crash them
    arrived: float = 0.0  # by the clock of whoever calls the scheduler

    computed: int = 0  # tokens whose KV is in `blocks`
    scheduled: int = 0  # the same, once the steps in flight have ended
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    pins: int = 0  # steps and transfers that use `blocks`; while any does, they are not reused
    due: float = 0.0  # when a stream's next token must come, for its mean pace to be on target
    kept_waiting: bool = False  # its last token came from another group, perhaps a whole step ago
    mask: bytes | None = None  # under a grammar, the tokens that may come next, once that is known
    admissions: int = 0
    ended: bool = False

    def hash_blocks(self, block_size: int) -> list[bytes]:
        return extend_hashes(self.hashes, self.tokens, block_size, self.job.sampling.cache_salt)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def scoring(self) -> bool:
        """Each of its prompt's tokens is to get a log probability, so no cached KV will do."""
        return self.job.sampling.echo and self.job.sampling.logprobs and not self.generated

    @property
    def gap(self) -> int:
        """Known tokens that no step has taken on yet."""
        return 0 if self.incoming else len(self.tokens) - self.scheduled
