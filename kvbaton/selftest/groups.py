"""Runs the tiny model on real ranks, and compares their tokens with those of the plain torch reference."""

import secrets
from dataclasses import dataclass

from kvbaton.common import rpc
from kvbaton.common.addresses import join_address
from kvbaton.common.model.cache import CacheSpec, LayerCache
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.sampling import with_defaults
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.distributed.executor import Executor
from kvbaton.engine.distributed.rank import Rank
from kvbaton.engine.distributed.remote_ranks import RemoteRanks
from kvbaton.engine.distributed.start_up import start_ranks
from kvbaton.engine.kv.block_tables import BlockTables
from kvbaton.engine.planning.group_plan import plan_group
from kvbaton.kvtransfer import source
from kvbaton.kvtransfer.plan import slot_mapping
from kvbaton.protos.v1.transfer_pb2 import KvLease, KvLocation
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.selftest.report import Mismatch

PROMPT, NUM_TOKENS = list(range(3, 120, 3)), 6
SETTINGS = {"kv_blocks": 8, "max_batch_tokens": 8, "max_sequences": 1, "max_model_len": 128}
MAX_LOGPROB_ERROR = 1e-3
ONE_PART = CacheSpec.of({0: LayerCache(heads=1, head_size=1)})
Ranks = Rank | RemoteRanks


@dataclass(frozen=True)
class Generated:
    tokens: list[int]
    logprobs: list[float]


def new_sequence(prompt: list[int], blocks: list[int], **sampling: float) -> Sequence:
    """For a model with one cache part, whose blocks are then these pages."""
    request = EngineRequest(0, prompt, with_defaults(Sampling(max_tokens=1, seed=1, **sampling)))  # type: ignore[arg-type]
    tables = BlockTables(ONE_PART)
    tables.add(ONE_PART.parts[0], dict(enumerate(zip(blocks, strict=True))))
    return Sequence(request, [0], [*prompt], tables=tables)


async def generate(ranks: Ranks, blocks: list[int], known: list[int], num_computed: int = 0) -> Generated:
    """Samples the tokens that follow PROMPT and `known`. `blocks` have the KV of the first `num_computed`."""
    sequence, generated = new_sequence(PROMPT, blocks, logprobs=True), Generated([], [])
    sequence.tokens += known
    while sequence.num_output < NUM_TOKENS:
        stop = min(num_computed + ranks.sizes.max_batch_tokens, len(sequence.tokens))
        chunk = Chunk(sequence, num_computed, stop, (0,) if stop == len(sequence.tokens) else ())
        output, num_computed = await ranks.run(prepare_input([chunk], ranks.sizes.block_size)), stop
        sequence.tokens += output.tokens
        generated.tokens.extend(output.tokens)
        generated.logprobs.extend(output.logprobs)
    return generated


def compare(ours: Generated, expected: Generated) -> str:
    """With the last tokens of `expected`."""
    tokens, logprobs = expected.tokens[-len(ours.tokens) :], expected.logprobs[-len(ours.tokens) :]
    if ours.tokens != tokens:
        raise Mismatch(f"tokens {ours.tokens}, where the reference has {tokens}")
    errors = [abs(a - b) for a, b in zip(ours.logprobs, logprobs, strict=True)]
    if not all(error <= MAX_LOGPROB_ERROR for error in errors):
        raise Mismatch(f"logprobs {ours.logprobs}, where the reference has {logprobs}")
    return f"the reference's {len(tokens)} tokens, with logprobs within {max(errors):.1g}"


async def check_model(ranks: Ranks, expected: Generated) -> str:
    return compare(await generate(ranks, [5, 1, 2], []), expected)


async def check_hand_off(prefill: Ranks, decode: Ranks, expected: Generated) -> str:
    sizes, tokens, theirs, ours = prefill.sizes, range(len(PROMPT)), [4, 7, 3], [3, 1, 2]
    await generate(prefill, theirs, expected.tokens[:-1])
    async with rpc.listen("127.0.0.1", 0) as server:
        endpoints = prefill.endpoints(server, join_address("127.0.0.1", server.port))
        await server.start(source.SERVICE)
        lease = KvLease(
            id=secrets.token_bytes(16),
            block_size=sizes.block_size,
            pages=theirs,
            starts=[0],
            tokens=len(tokens),
        )
        await prefill.open_lease(lease)
        location = KvLocation(endpoints=endpoints, kv_dtype=sizes.kv_dtype, lease_id=lease.id)
        (transport,) = await decode.pull(
            location, 0, tokens, slot_mapping([ours], decode.sizes.block_size, tokens)
        )
    generated = await generate(decode, ours, expected.tokens[:1], len(PROMPT))
    return f"by {transport.replace('_', ' ')}: {compare(generated, expected)}"


async def check_failover(replacement: Ranks, expected: Generated) -> str:
    """A group continues a stream from nothing but its tokens so far."""
    return compare(await generate(replacement, [6, 7, 4], expected.tokens[:3]), expected)


async def check_parallel_group(
    executor: Executor, files: ModelFiles, settings: WorkerSettings, expected: Generated
) -> str:
    async with (
        executor.launch(lambda nodes: plan_group(files.config, settings, nodes)) as (plan, processes),
        start_ranks(plan, processes, files, {}, settings) as ranks,
    ):
        return f"TP={settings.tp} by {ranks.infos[0].all_reduce}: {await check_model(ranks, expected)}"
