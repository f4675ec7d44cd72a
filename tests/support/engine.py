"""Sequences and schedulers, for tests that drive a part of the engine by hand."""

from kvbaton.common.sampling import with_defaults
from kvbaton.engine.core.policy import SchedulingPolicy
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.kv.manager import KvManager
from kvbaton.protos.v1.types_pb2 import Sampling


def new_sequence(prompt, output=(), adapter=0, **sampling):
    request = EngineRequest(0, list(prompt), with_defaults(Sampling(**{"max_tokens": 1} | sampling)))
    request.adapter_id, request.adapter_digest = adapter, str(adapter or "")
    return Sequence(request, list(range(request.sampling.n)), [*prompt, *output])


def new_scheduler(blocks, block_size, max_batch_tokens, max_sequences, **policy):
    return Scheduler(
        KvManager(blocks, block_size), SchedulingPolicy(max_batch_tokens, max_sequences, **policy)
    )
