"""Sequences and schedulers, for tests that drive a part of the engine by hand."""

from kvbaton.common.model.cache import CacheSpec, LayerCache, RankCache
from kvbaton.common.sampling import with_defaults
from kvbaton.engine.core.policy import SchedulingPolicy
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.kv.block_tables import BlockTables
from kvbaton.engine.kv.manager import KvManager
from kvbaton.protos.v1.types_pb2 import Sampling

ONE_PART = CacheSpec.of({0: LayerCache(1, 1)})


def new_sequence(prompt, output=(), adapter=0, **sampling):
    request = EngineRequest(0, list(prompt), with_defaults(Sampling(**{"max_tokens": 1} | sampling)))
    request.adapter_id, request.adapter_digest = adapter, str(adapter or "")
    return Sequence(request, list(range(request.sampling.n)), [*prompt, *output])


def give_pages(sequence, pages, cache=ONE_PART):
    """Its blocks take these pages in turn."""
    sequence.tables, pages = BlockTables(cache), iter(pages)
    for number, taken in enumerate(zip(*[pages] * cache.pages_per_block, strict=True)):
        for part in cache.parts:
            sequence.tables.add(part, {number: taken[cache.tables_of(part)]})
    return sequence


def new_scheduler(blocks, block_size, max_batch_tokens, max_sequences, cache=ONE_PART, **policy):
    kv = KvManager(cache, blocks, block_size, max_batch_tokens)
    return Scheduler(kv, SchedulingPolicy(max_batch_tokens, max_sequences, **policy))


def held_by_rank(layers, heads, head_size):
    """These ranges of a cache with one part."""
    spec = CacheSpec.of(dict.fromkeys(range(layers.stop), LayerCache(heads.stop, head_size)))
    return RankCache.of(spec, layers, {0: heads})
