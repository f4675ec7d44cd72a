"""Measures the load that a group reports to its routers, for placement and for scaling.

In the `Load` message, whose names are public, a "stream" is a sequence that is past its first token.
"""

from kvbaton.common.cache_sources import CacheSource, is_as_precise
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.core.step_builder import Chunk, size_of
from kvbaton.protos.v1.types_pb2 import Load

PREDICTION_SECONDS = 0.25  # how long predictions are reused, unless the number of sequences changes
PULL_DECAY = 0.9  # each pull multiplies the weight of all earlier ones by this
PULL_MEMORY_SECONDS = 60  # then a speed is forgotten, or one slow pull could prevent all later ones


class LoadMeter:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._policy = scheduler, scheduler.policy
        self.kv_bytes_received, self.rounded_kv_dtype = 0, ""
        self.hits = Load()  # with only the counts of cache hits
        self._prompt_seconds = 0.0
        self._pulled_tokens = self._pull_seconds = self._last_pull = 0.0
        self._drafted_tokens = self._accepted_tokens = 0
        self._predictions, self._predicted_for = Load(), (-1, False, 0.0)

    def observe_step(self, chunks: list[Chunk], seconds: float) -> None:
        """The time that the step took beyond that of its decode chunks counts as time spent on prompts."""
        decodes = [chunk for chunk in chunks if chunk.is_decode]
        if len(decodes) < len(chunks):
            decode_seconds = self._policy.cost_model.seconds(size_of(decodes)) if decodes else 0
            self._prompt_seconds += max(seconds - decode_seconds, 0) / self._policy.pipeline_depth

    def observe_pull(self, tokens: int, seconds: float, now: float) -> None:
        weight = PULL_DECAY if self._pull_speed(now) else 0
        self._pulled_tokens = weight * self._pulled_tokens + tokens
        self._pull_seconds, self._last_pull = weight * self._pull_seconds + seconds, now

    def observe_kv_dtype(self, theirs: str, ours: str) -> None:
        """It is about to pull KV in that dtype."""
        so_far = self.rounded_kv_dtype
        if not is_as_precise(theirs, so_far or ours):
            self.rounded_kv_dtype = theirs if is_as_precise(so_far or ours, theirs) else "fp8"

    def count_hit(self, source: CacheSource, tokens: int, num_bytes: int) -> None:
        for name, count in {f"{source}_hit_tokens": tokens, f"{source}_hit_bytes": num_bytes}.items():
            setattr(self.hits, name, getattr(self.hits, name) + count)

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self._drafted_tokens += drafted
        self._accepted_tokens += accepted

    def read(self, now: float) -> Load:
        running, waiting = self._scheduler.running, self._scheduler.waiting
        load = Load(
            running=len(running),
            waiting=len(waiting),
            pending_tokens=sum(
                len(s.tokens) - s.num_computed if s.state is SequenceState.RUNNING else _tokens_to_come(s)
                for s in (*running, *waiting)
            ),
            kv_blocks_in_use=self._scheduler.kv.num_blocks_in_use,
            kv_bytes_received=self.kv_bytes_received,
            rounded_kv_dtype=self.rounded_kv_dtype,
            pull_speed=self._pull_speed(now),
            prompt_seconds=self._prompt_seconds,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )
        if (situation := (len(running), bool(waiting), now // PREDICTION_SECONDS)) != self._predicted_for:
            self._predictions, self._predicted_for = self._predict(), situation
        load.MergeFrom(self._predictions)
        load.MergeFrom(self.hits)
        return load

    def _pull_speed(self, now: float) -> float:
        is_known = self._pull_seconds and now - self._last_pull < PULL_MEMORY_SECONDS
        return max(self._pulled_tokens, 1) / self._pull_seconds if is_known else 0

    def _predict(self) -> Load:
        scheduler, policy, kv = self._scheduler, self._policy, self._scheduler.kv
        running = [len(s.tokens) for s in scheduler.running if s.num_output]
        waiting = [len(s.tokens) for s in scheduler.waiting if s.num_output]
        streams = len(running) + len(waiting)
        reads = (sum(running) + sum(waiting)) // policy.pipeline_depth
        step = StepSize(policy.max_chunks(streams), reads, reads)
        # With sliding windows, a sequence takes less of the pool than its length.
        pages = sum(kv.spec.most_pages(length, kv.block_size, 0) for length in waiting)
        waiting_tokens = min(sum(waiting), pages * kv.block_size // kv.spec.pages_per_block)
        return Load(
            prompt_speed=policy.prompt_speed(scheduler.running),
            streams=streams,
            # Running sequences may share blocks, such as those of a system prompt.
            stream_tokens=min(sum(running), kv.num_blocks_in_use * kv.block_size) + waiting_tokens,
            stream_step=policy.cost_model.seconds(step) if streams else 0,
            quickest_step=policy.cost_model.quickest_step,
        )


def _tokens_to_come(s: Sequence) -> int:
    """What this group will compute of a sequence that waits for blocks, a hand-off or a prefix."""
    if s.state is SequenceState.WAITING:
        return len(s.tokens) - s.num_expected_hits
    return len(s.tokens) - s.request.num_prefix_tokens if s.request.num_prefix_tokens else 0
