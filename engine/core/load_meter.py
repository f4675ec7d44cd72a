"""What a group tells its routers of its load, for placement and for scaling."""

import time

from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.scheduler import Chunk, Scheduler, effort_of
from kvbaton.protos.v1.types_pb2 import Load

TYPICAL_PROMPT = 512  # tokens; the length at which a group states its speed


class LoadMeter:
    def __init__(self, scheduler: Scheduler, depth: int) -> None:
        self._scheduler, self._depth = scheduler, depth
        self.kv_bytes_received = 0
        self._prompt_seconds = 0.0
        self._occasion, self._predictions = (0, 0, 0), Load()

    def stepped(self, chunks: list[Chunk], seconds: float) -> None:
        """Prompts are charged with whatever the step took beyond its streams alone."""
        streams = [chunk for chunk in chunks if chunk.stop - chunk.start == 1 and chunk.sequence.generated]
        if len(streams) < len(chunks):
            alone = self._scheduler.pace.seconds(effort_of(streams)) if streams else 0
            self._prompt_seconds += max(seconds - alone, 0) / self._depth

    def read(self) -> Load:
        s = self._scheduler
        load = Load(
            running=len(s.running),
            waiting=len(s.waiting),
            pending_tokens=sum(
                len(q.tokens) - q.computed for q in (*s.running, *s.waiting) if not q.incoming
            ),
            kv_blocks_in_use=s.pool.in_use,
            kv_bytes_received=self.kv_bytes_received,
            prompt_seconds=self._prompt_seconds,
        )
        # Worked out anew when the streams change, and now and then, but not at every step.
        if (occasion := (load.running, bool(load.waiting), int(4 * time.monotonic()))) != self._occasion:
            self._occasion, self._predictions = occasion, self._predict()
        load.MergeFrom(self._predictions)
        return load

    def _predict(self) -> Load:
        s = self._scheduler
        lengths = [len(q.tokens) for q in (*s.running, *s.waiting) if q.generated]
        rows, reads = -(-len(lengths) // self._depth), sum(lengths) // self._depth
        # Running streams may share blocks, such as a system prompt's.
        held = min(sum(len(q.tokens) for q in s.running if q.generated), s.pool.in_use * s.block_size)
        return Load(
            prompt_speed=s.prompt_speed(TYPICAL_PROMPT),
            streams=len(lengths),
            stream_tokens=held + sum(len(q.tokens) for q in s.waiting if q.generated),
            stream_step=s.pace.seconds(StepSize(rows, reads, reads)) if lengths else 0,
            quickest_step=s.pace.quickest,
        )
