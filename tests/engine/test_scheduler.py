"""The scheduler and its pool, against a model of the cache that remembers what each slot holds."""

import random
from collections import Counter, deque
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.common.limits import MAX_CHOICES
from kvbaton.common.model.cache import CacheSpec, KeepAll, KeepWindow, LayerCache
from kvbaton.engine.core.cost_model import StepCostModel, StepSize
from kvbaton.engine.core.kv_sources import Received
from kvbaton.engine.core.load_meter import LoadMeter
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.core.step_builder import size_of
from kvbaton.engine.kv.block_pool import BlockPool
from kvbaton.engine.step import StepOutput
from kvbaton.protos.v1.worker_pb2 import SampledToken
from tests.support.engine import ONE_PART, new_scheduler, new_sequence

BLOCK = 4


def sequence(prompt, max_tokens=1, num_tokens_to_isolate=0, **sampling):
    made = new_sequence(prompt, max_tokens=max_tokens, **sampling)
    made.num_tokens_to_isolate = num_tokens_to_isolate
    return made


def complete(scheduler, chunks, now=0.0):
    tokens = [sum(chunk.sequence.tokens) % 2 for chunk in chunks if chunk.choices]
    return scheduler.update(chunks, StepOutput(tokens, [0.0] * len(tokens)), now)


class CacheModel:
    def __init__(self, blocks, budget, depth, cache=ONE_PART):
        self.scheduler = new_scheduler(
            blocks, BLOCK, budget, 5, cache, pipeline_depth=depth, tpot_target=0.02, ttft_target=0.04
        )
        self.num_sampled, self.parts = Counter(), cache.parts
        self.now = 0.0
        self.scheduler.policy.cost_model.observe(StepSize(1), 0.01)
        self.scheduler.policy.cost_model.observe(StepSize(11), 0.02)
        self.budget, self.depth, self.in_flight = budget, depth, deque()
        self.slots, self.index, self.everyone = {}, set(), []

    def write(self, s, part, positions):
        for i in positions:
            self.slots |= {(page, i % BLOCK): (part, s.tokens[: i + 1]) for page in self.pages(s, part, i)}

    def compute(self, s, start, stop):
        for part in self.parts:
            for i in range(part.first_needed(start), start):
                found = [self.slots[page, i % BLOCK] for page in self.pages(s, part, i)]
                assert found == [(part, s.tokens[: i + 1])] * part.pages
            self.write(s, part, range(start, stop))

    def pages(self, s, part, position):
        block = s.tables.blocks[part.index][position // BLOCK]
        assert list(block) == s.tables.pages_of(part)[:, position // BLOCK].tolist()
        return block

    def tick(self):
        scheduler, self.now = self.scheduler, self.now + 0.01
        if len(self.in_flight) < self.depth and (chunks := scheduler.schedule(self.now)):
            assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.budget
            self.in_flight.append(chunks)
            in_flight = [chunk for step in self.in_flight for chunk in step]
            assert len(in_flight) == 1 or not any(chunk.sequence.num_tokens_to_isolate for chunk in in_flight)
        elif self.in_flight:
            for chunk in (chunks := self.in_flight.popleft()):
                self.compute(chunk.sequence, chunk.start, chunk.stop)
            self.num_sampled.update(out.chunk.sequence for out in complete(scheduler, chunks) if out.tokens)
        else:
            for s in [s for s in scheduler.running if s.state is SequenceState.RECEIVING]:
                starts = scheduler.kv.reserve(s, len(s.tokens))
                for part, start in zip(self.parts, starts, strict=True):
                    self.write(s, part, range(start, len(s.tokens)))
                scheduler.finish_receiving(s, Received(starts, len(s.tokens), 0), [])
        scheduler.allocate_for_receivers(self.now)
        for preempted in scheduler.take_preempted_receivers():  # its router starts it again
            self.everyone.remove(preempted)
            self.everyone.append(again := Sequence(preempted.request, [0], preempted.tokens))
            scheduler.add(again, receives_kv=True)
        self.check()

    def check(self):
        pool = self.scheduler.kv.pool
        held = Counter(block for s in self.everyone for block in s.tables.in_order())
        assert len({page for block in held for page in block}) == sum(map(len, held)) == pool.in_use
        assert all(block in pool.cached.values() for block, holders in held.items() if holders > 1)
        assert not any(s.tables.num_pages for s in self.scheduler.waiting)
        for block_hash, cached in pool.take_changes().items():
            (self.index.add if cached else self.index.discard)(block_hash)
        assert self.index == pool.cached.keys()


@given(
    st.integers(0, 2**32),
    st.integers(0, 12),
    st.integers(1, 24),
    st.integers(1, 3),
    st.lists(
        st.sampled_from([KeepAll(), KeepWindow(1), KeepWindow(5), KeepWindow(8)]), min_size=1, max_size=4
    ),
)
def test_every_sequence_finishes_on_its_own_kv_and_no_block_leaks(seed, spare_blocks, budget, depth, keeps):
    cache = CacheSpec.of({layer: LayerCache(1, 1, each) for layer, each in enumerate(keeps)})
    blocks = -(-cache.most_pages(32, BLOCK, budget) // cache.pages_per_block) + spare_blocks
    rng, model = random.Random(seed), CacheModel(blocks, budget, depth, cache)
    scheduler, cancelled = model.scheduler, set()
    for _ in range(20):
        owner = {"priority": rng.choice([0, 0, 1]), "batch_id": rng.choice(["", "b"])}
        s = sequence(rng.choices([0, 1], [9, 1], k=rng.randint(1, 20)), rng.randint(1, 12), **owner)
        s.request.tenant = rng.choice("aab")
        s.num_tokens_to_isolate, s.arrival_time = rng.choice([0, 0, 0, 1, 4]), model.now
        model.everyone.append(s)
        scheduler.add(s, receives_kv=rng.random() < 0.3)
        for _ in range(rng.randint(0, 6)):
            model.tick()
        if rng.random() < 0.2 and (victim := rng.choice(model.everyone)).state is not SequenceState.FINISHED:
            cancelled.add(victim)
            scheduler.finish(victim)
    for _ in range(10_000):
        if not (scheduler.waiting or scheduler.running or model.in_flight):
            break
        model.tick()
    assert all(
        model.num_sampled[s] == s.request.sampling.max_tokens for s in model.everyone if s not in cancelled
    )
    assert scheduler.kv.pool.in_use == 0


def test_a_long_prompt_is_chunked_behind_the_running_streams():
    scheduler = new_scheduler(100, BLOCK, max_batch_tokens=8, max_sequences=4)
    long, stream = sequence(range(100)), sequence([7])
    scheduler.add(long)
    scheduler.add(stream, receives_kv=True)
    complete(scheduler, scheduler.schedule())
    scheduler.allocate_for_receivers()
    scheduler.finish_receiving(stream, Received([0], len(stream.tokens), 0), [])
    assert [(c.sequence, c.start, c.stop) for c in scheduler.schedule()] == [(stream, 0, 1), (long, 8, 15)]


@pytest.mark.parametrize("length", [1, 5])
def test_a_prompt_that_needs_all_of_a_steps_samples_gets_them_beside_a_stream(length):
    scheduler = new_scheduler(400, BLOCK, max_batch_tokens=64, max_sequences=8)
    scheduler.add(sequence([7], max_tokens=99))
    complete(scheduler, scheduler.schedule(), 1.0)
    scheduler.add(many := sequence(range(length), n=MAX_CHOICES))
    for _ in range(2):
        chunks = scheduler.schedule()
        tokens = [0 for chunk in chunks for _ in chunk.choices]
        scheduler.update(chunks, StepOutput(tokens, [0.0] * len(tokens)), 2.0)
    assert many.state is SequenceState.FINISHED


def test_a_pipeline_gets_a_batch_for_each_stage():
    scheduler = new_scheduler(100, BLOCK, max_batch_tokens=64, max_sequences=8, pipeline_depth=3)
    for token in range(6):
        scheduler.add(sequence([token]))
    assert [len(scheduler.schedule()) for _ in range(4)] == [2, 2, 2, 0]


def test_an_isolated_sequence_takes_turns_with_the_others_until_its_isolation_ends():
    scheduler = new_scheduler(100, BLOCK, max_batch_tokens=64, max_sequences=8)
    scheduler.add(suspect := sequence([1], max_tokens=9, num_tokens_to_isolate=2))
    scheduler.add(other := sequence([2], max_tokens=9))
    steps = []
    for _ in range(5):
        chunks = scheduler.schedule()
        steps.append([chunk.sequence for chunk in chunks])
        complete(scheduler, chunks)
    assert steps == [[other], [suspect], [other], [suspect], [suspect, other]]


def true_seconds(size):
    return 0.01 + 1e-3 * size.tokens + 1e-6 * size.kv_reads + 2e-7 * size.attention_pairs


def taught(cost_model):
    rng = random.Random(0)
    for _ in range(300):
        size = StepSize().plus(rng.randint(0, 1000), rng.choice([1, 1, 30, 200]))
        for _ in range(rng.randint(0, 12)):
            size = size.plus(rng.randint(0, 1000), 1)
        cost_model.observe(size, true_seconds(size) * rng.uniform(0.9, 1.1))
    return cost_model


def test_step_costs_are_learnt_from_noisy_steps_in_spite_of_a_stall():
    cost_model = taught(StepCostModel())
    cost_model.observe(StepSize().plus(5, 1), 30)
    for size in [StepSize().plus(5, 1)] * 10:
        cost_model.observe(size, true_seconds(size))
    for size in (StepSize().plus(500, 1), StepSize().plus(0, 100), StepSize().plus(900, 1).plus(900, 200)):
        assert cost_model.seconds(size) == pytest.approx(true_seconds(size), rel=0.1)


def test_predictions_follow_within_a_few_steps_when_a_borrowed_core_is_taken_back():
    cost_model, size = taught(StepCostModel()), StepSize().plus(0, 30)
    for _ in range(8):
        cost_model.observe(size, 2 * true_seconds(size))
    assert cost_model.seconds(size) == pytest.approx(2 * true_seconds(size), rel=0.1)


@pytest.mark.parametrize(
    ("streams", "target", "least", "most"),
    [
        (0, 0.05, 0.04, 0.05),
        (0, 1, 0.25, 1),
        (4, 0.05, 0.04, 0.05),
        (4, 0.2, 0.16, 0.2),
        (4, 0.005, 0.02, 0.03),
    ],
)
def test_prompts_get_the_time_that_streams_and_first_tokens_leave(streams, target, least, most):
    scheduler = new_scheduler(400, BLOCK, 256, 16, tpot_target=target)
    taught(scheduler.policy.cost_model)
    for token in range(streams):
        scheduler.add(sequence([token], max_tokens=100))
    complete(scheduler, scheduler.schedule())
    for first, length in enumerate((5, 300, 300)):
        scheduler.add(sequence(range(first, first + length)))
    assert least < true_seconds(size_of(scheduler.schedule())) < most
    assert len(scheduler.waiting) == 1  # a prompt that is not in the step has no blocks yet


@pytest.mark.parametrize(("ttft_target", "seconds"), [(9, 0.27), (0.2, 0.1)])
def test_a_lone_prompt_gets_full_chunks_unless_a_newcomer_would_wait_too_long(ttft_target, seconds):
    scheduler = new_scheduler(400, BLOCK, 256, 16, tpot_target=0.05, ttft_target=ttft_target)
    taught(scheduler.policy.cost_model)
    scheduler.add(sequence(range(600)))
    assert true_seconds(size_of(scheduler.schedule())) == pytest.approx(seconds, rel=0.1)


def test_a_stream_has_each_token_within_the_target_of_its_last_even_after_a_hand_off():
    scheduler, times = new_scheduler(2000, BLOCK, 256, 16, tpot_target=0.05), [1.0]
    taught(scheduler.policy.cost_model)
    scheduler.add(stream := sequence([7], max_tokens=60), receives_kv=True)
    scheduler.allocate_for_receivers()
    scheduler.add(sequence(range(3000)))
    scheduler.finish_receiving(stream, Received([0], len(stream.tokens), 0), [SampledToken(id=1)], times[0])
    now = times[0] + 0.02  # the step that was running has ended
    for _ in range(30):
        chunks = scheduler.schedule(now)
        times.append(now := now + true_seconds(size_of(chunks)))
        complete(scheduler, chunks, now)
    assert all(0.038 < later - earlier < 0.05 for earlier, later in pairwise(times))


def test_streams_that_do_not_fit_take_turns_so_that_a_small_owner_stays_on_target():
    scheduler, now = new_scheduler(400, BLOCK, 256, 128, tpot_target=0.05), 0.0
    many = [sequence([token], max_tokens=99, batch_id="b") for token in range(100)]
    for each in (*many, lone := sequence([100], max_tokens=99)):
        scheduler.add(each)
    complete(scheduler, scheduler.schedule())
    taught(scheduler.policy.cost_model)
    for _ in range(20):
        chunks = scheduler.schedule(now)
        seconds = true_seconds(size_of(chunks))
        assert 0.025 < seconds < 0.035
        complete(scheduler, chunks, now := now + seconds)
    assert lone.num_output == 21
    assert all(4 <= each.num_output <= 7 for each in many)


def streaming(scheduler, costs, sequences):
    """They get their first tokens, and steps then have these costs."""
    for each in sequences:
        scheduler.add(each)
    while not all(each.num_output for each in sequences):
        complete(scheduler, scheduler.schedule())
    scheduler.policy.cost_model._costs, scheduler.policy.cost_model.quickest_step = costs, costs[0]
    return scheduler


def test_steps_in_turns_are_not_so_short_that_they_only_read_the_weights():
    many = [sequence([token], max_tokens=9, batch_id="b") for token in range(100)]
    scheduler = new_scheduler(400, BLOCK, 256, 128, tpot_target=0.05)
    streaming(scheduler, [0.03, 0.001, 0, 0], [*many, sequence([100], max_tokens=9)])
    assert len(scheduler.schedule()) == 16


def test_streams_that_all_miss_the_target_are_all_in_each_step():
    streams = [sequence([token] * (1 + token % 3), max_tokens=99) for token in range(16)]
    scheduler = new_scheduler(400, BLOCK, 256, 128, tpot_target=0.05)
    assert len(streaming(scheduler, [0.01, 0.01, 0.001, 0], streams).schedule()) == 16


def test_streams_take_even_turns_when_steps_are_scheduled_ahead():
    many = [sequence([token], max_tokens=99, batch_id="b") for token in range(57)]
    scheduler = new_scheduler(4000, BLOCK, 256, 128, tpot_target=0.05)
    streaming(scheduler, [0.0095, 0.001, 0, 0], [*many, sequence([100], max_tokens=99)])
    chunks, turns = scheduler.schedule(), []
    for now in range(1, 13):
        turns.append(many[0] in [chunk.sequence for chunk in chunks])
        ahead = scheduler.schedule_ahead(chunks, now)
        complete(scheduler, chunks, now)
        chunks = ahead
    assert turns == turns[:3] * 4
    assert sum(turns) == 4


def test_a_stream_goes_on_when_the_only_one_that_fits_the_step_lacks_a_block():
    streams = [sequence(range(5), max_tokens=4), sequence(range(10, 18), max_tokens=4)]
    scheduler = streaming(
        new_scheduler(4, BLOCK, 256, 4, tpot_target=0.05, ttft_target=0.2), [0.01, 0.001, 0.008, 0], streams
    )
    for now in range(1, 20):
        if chunks := scheduler.schedule(now):
            complete(scheduler, chunks, now)
    assert [each.state for each in streams] == [SequenceState.FINISHED] * 2


@pytest.mark.parametrize(("now", "first"), [(0.1, 0), (1.95, 1), (10.0, 0)])
def test_a_prompt_that_is_late_anyway_lets_others_pass_but_not_for_ever(now, first):
    scheduler = new_scheduler(400, BLOCK, 256, 16, tpot_target=0.05, ttft_target=2)
    taught(scheduler.policy.cost_model)
    prompts = [sequence(range(100)), sequence(range(1, 200))]
    prompts[1].arrival_time = now
    for prompt in prompts:
        scheduler.add(prompt)
    (chunk,) = scheduler.schedule(now)  # a step that samples a first token takes no further prompt
    assert (chunk.sequence, chunk.stop) == (prompts[first], len(prompts[first].tokens))


def test_a_hand_off_does_not_wait_for_prompts_that_wait_for_a_step():
    scheduler = new_scheduler(100, BLOCK, max_batch_tokens=8, max_sequences=4)
    scheduler.add(sequence(range(100)))
    scheduler.add(sequence([1, 2]))
    scheduler.add(arriving := sequence([7]), receives_kv=True)
    scheduler.schedule()
    scheduler.allocate_for_receivers()
    assert arriving.has_blocks


def test_allocating_for_a_receiver_reports_the_prompt_ahead_that_now_needs_a_step():
    scheduler = new_scheduler(2, BLOCK, 8, 4)
    scheduler.add(ahead := sequence(range(8)))
    scheduler.add(receiver := sequence(range(1, 9)), receives_kv=True)
    assert (scheduler.allocate_for_receivers(), scheduler.allocate_for_receivers()) == (True, False)
    assert (ahead.state, receiver.state) == (SequenceState.RUNNING, SequenceState.WAITING_TO_RECEIVE)


def test_a_pinned_sequence_keeps_its_blocks_after_it_ends():
    scheduler = new_scheduler(2, BLOCK, 8, 4)
    scheduler.add(s := sequence(range(8)), receives_kv=True)
    scheduler.allocate_for_receivers()
    scheduler.kv.pin(s)
    scheduler.finish(s)
    assert scheduler.kv.pool.in_use == 2
    scheduler.kv.unpin(s)
    assert scheduler.kv.pool.in_use == 0


def test_eviction_takes_the_least_recently_used_and_ends_before_starts():
    pool = BlockPool(4)
    for hashes in ([b"a1", b"a2"], [b"b1", b"b2"]):
        blocks = [pool.take(1), pool.take(1)]
        for block, block_hash in zip(blocks, hashes, strict=True):
            pool.cache(block, block_hash)
        pool.release(blocks)
    first = [pool.cached[b"a1"], pool.cached[b"a2"]]
    assert (pool.free, pool.pages_to_reuse(first)) == (4, 2)
    pool.release(list(map(pool.reuse, first)))
    pool.take(1)
    assert pool.cached.keys() == {b"a1", b"a2", b"b1"}


def test_a_prefix_that_streams_share_counts_once_in_the_load():
    model = CacheModel(blocks=100, budget=64, depth=1)
    for number in range(5):
        model.everyone.append(stream := sequence([1] * 40 + [number], max_tokens=99))
        model.scheduler.add(stream)
        while not stream.num_output:
            model.tick()
    load = LoadMeter(model.scheduler).read(0.0)
    assert (load.streams, load.stream_tokens) == (5, BLOCK * model.scheduler.kv.pool.in_use)
    assert load.stream_tokens < 100
