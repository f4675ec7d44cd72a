"""The scheduler: `schedule` decides what a step computes, and `update` takes in its output.

It touches no tensor and does no I/O. It has no prefill or decode phase either: a sequence has tokens whose
KV is not computed yet, and each step computes some of them.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from kvbaton.common.sampling import finish_reason
from kvbaton.engine.core.fair_order import VirtualTime, keep_order
from kvbaton.engine.core.fair_shares import FairShares
from kvbaton.engine.core.kv_sources import Received
from kvbaton.engine.core.outputs import ChunkOutput, split_output
from kvbaton.engine.core.policy import MIN_CHUNK, SchedulingPolicy
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import NO_DRAFT, TRANSITIONS, WITH_BLOCKS, WITHOUT_BLOCKS, Sequence
from kvbaton.engine.core.sequence import SequenceState as State
from kvbaton.engine.core.step_builder import Chunk, StepBuilder, by_adapter, max_samples, size_of
from kvbaton.engine.kv.manager import KvManager
from kvbaton.engine.step import StepOutput
from kvbaton.protos.v1.worker_pb2 import SampledToken

MAX_PREFIX_FETCHES = 4  # at once. A sequence cannot be preempted while it fetches.


class Scheduler:
    def __init__(self, kv: KvManager, policy: SchedulingPolicy) -> None:
        self.kv, self.policy = kv, policy
        self.waiting: deque[Sequence] = deque()  # these have no blocks
        self.running: list[Sequence] = []  # these have blocks, in the order of getting them; receivers too
        self.isolated: Sequence | None = None  # the sequence that runs alone in the step in flight
        self.num_preemptions = 0
        self._by_request: dict[EngineRequest, list[Sequence]] = {}
        self._virtual_time = VirtualTime()
        self._steps_in_flight = 0
        self._last_step_was_isolated = False
        self._newly_allocated: list[Sequence] = []
        self._preempted_receivers: list[Sequence] = []
        self._blocked: list[Sequence] = []  # these lacked room even after preempting others

    def add(self, sequence: Sequence, receives_kv: bool = False) -> None:
        """With `receives_kv`, it gets blocks but no steps until `finish_receiving`."""
        self._by_request.setdefault(sequence.request, []).append(sequence)
        sequence.num_expected_hits = max(self.kv.num_cached(sequence), sequence.num_to_fetch)
        self._virtual_time.enter(sequence)
        self._move(sequence, State.WAITING_TO_RECEIVE if receives_kv else State.WAITING)

    def finish(self, sequence: Sequence) -> None:
        """Its blocks are freed once no step or transfer uses them."""
        self._move(sequence, State.FINISHED)
        self._by_request[sequence.request].remove(sequence)
        if not self._by_request[sequence.request]:
            del self._by_request[sequence.request]

    def sequences_of(self, request: EngineRequest) -> list[Sequence]:
        """The unfinished ones."""
        return self._by_request.get(request, [])

    def schedule(self, now: float = 0.0) -> list[Chunk]:
        """The next step, which is empty if there is nothing to run. Pass each to `update`, in order.

        A sequence that may have crashed a group is isolated: it gets steps of its own, with no other step
        in flight. Such steps alternate with the shared ones.
        """
        if self.isolated:
            return []
        isolated_first = not self._last_step_was_isolated and any(
            s.num_tokens_to_isolate and s.num_unscheduled for s in self.running
        )
        if isolated_first and self._steps_in_flight:
            return []
        chunks = (isolated_first and self._isolated_step()) or self._shared_step(now) or self._isolated_step()
        self._last_step_was_isolated = self.isolated is not None
        self._steps_in_flight += bool(chunks)
        return by_adapter(chunks)

    def schedule_ahead(self, in_flight: list[Chunk], now: float = 0.0) -> list[Chunk]:
        """The step after the only one in flight, so that it can start without waiting for the scheduler.

        Its input tokens are those that `in_flight` samples. A sequence that stops at that token then gets one
        too many, which `update` discards. The step is empty unless both only decode, and nothing needs a
        decision that depends on the tokens: a preemption, a penalty, a grammar or a draft.
        """
        running = [s for s in self.running if s.state is State.RUNNING]
        if self.waiting or self.isolated or not self.kv.can_all_grow(len(running)):
            return []
        one_token_each = all(chunk.is_decode and not chunk.draft.tokens for chunk in in_flight)
        if not (one_token_each and all(s.can_run_ahead for s in running)):
            return []
        if 2 * self.policy.cost_model.seconds(size_of(in_flight)) > self.policy.longest_step:
            return []  # a new request would wait for both
        sample_of = {chunk.sequence: sample for sample, chunk in enumerate(in_flight)}
        continuing = [s for s in running if s.num_output + (s in sample_of) < s.request.sampling.max_tokens]
        budget = self.policy.budget(continuing, self.running, now)
        chunks = []
        for s in (budget.streams + budget.further_streams)[: self.policy.max_batch_tokens]:
            chunk = Chunk(
                s, s.num_scheduled, s.num_scheduled + 1, tuple(s.choices), 0, True, sample_of.get(s)
            )
            self.kv.grow(s, chunk.stop)
            chunks.append(self._mark_scheduled(chunk))
        self._steps_in_flight += bool(chunks)
        return by_adapter(chunks)

    def update(self, chunks: list[Chunk], output: StepOutput, now: float = 0.0) -> list[ChunkOutput]:
        """Appends a step's tokens to their sequences. Returns the outputs of those not aborted meanwhile."""
        self._steps_in_flight -= 1
        if self.isolated:
            self.isolated.num_tokens_to_isolate -= bool(chunks[0].choices)
            self.isolated = None
        outputs = []
        for each in split_output(chunks, output):
            sequence = each.chunk.sequence
            if not each.chunk.is_decode:
                self._virtual_time.advance(sequence, each.chunk.stop - each.chunk.start)
            if each.chunk.draft.tokens:
                self._accept_draft(sequence, each.chunk.draft.tokens[: each.num_accepted])
            # One that finished while it ran ahead never got this chunk's token.
            self._mark_computed(sequence, min(each.chunk.stop, len(sequence.tokens)))
            if each.chunk.state:
                self.kv.finish_state(sequence, each.chunk.state)
            self.kv.unpin(sequence)
            if sequence.state is not State.FINISHED:
                outputs.append(each)
                self._append(sequence, each.tokens[each.num_accepted :], now)
        self._virtual_time.keep_only(self._prompts())
        return outputs

    def allocate_for_receivers(self, now: float = 0.0) -> bool:
        """Gives blocks to the sequences that wait to receive KV, and to any ahead of them in the queue.

        Returns whether any got blocks. Those that were ahead then need a step.
        """
        num_waiting = len(self.waiting)
        if len(self.running) >= self.policy.max_sequences:
            return False
        if num_receivers := sum(s.state is State.WAITING_TO_RECEIVE for s in self.waiting):
            for sequence in self._without_deferred(self._order(list(self.waiting), now), now):
                if not num_receivers:
                    break
                num_receivers -= self._allocate(sequence, now) and sequence.state is State.RECEIVING
        return len(self.waiting) < num_waiting

    def finish_receiving(
        self,
        sequence: Sequence,
        received: Received | None,
        first_tokens: list[SampledToken],
        now: float = 0.0,
    ) -> None:
        """Ends a hand-off. Whatever did not arrive, the KV or the first tokens, is then computed here."""
        self._move(sequence, State.RUNNING)
        if received and not first_tokens and received.stop == len(sequence.tokens):
            # To sample here, the last prompt token must be computed here. A state cannot go back to it.
            received = None if self.kv.states else received._replace(stop=received.stop - 1)
        if received:
            self.add_fetched(sequence, received)
        else:  # its blocks were for the end of the prompt, and computing needs others
            self._start_again(sequence)
        self._append(sequence, first_tokens, now)

    def add_fetched(self, sequence: Sequence, received: Received) -> None:
        """It has come from another group or the disk."""
        self.kv.skip_to(sequence, received.starts, received.stop, leaving_for=len(self.running))
        self._mark_computed(sequence, received.stop)

    def finish_fetching(self, sequence: Sequence) -> None:
        """It computes whatever has not come."""
        self._move(sequence, State.RUNNING)

    def grow_for_draft(self, sequence: Sequence, num_tokens: int) -> bool:
        """It leaves a free block for each other sequence, so that a draft never causes a preemption."""
        return self.kv.grow(sequence, num_tokens, leaving_for=len(self.running) - 1)

    def take_allocated(self) -> list[Sequence]:
        """The first sequence of each request that has got blocks since the last call."""
        allocated, self._newly_allocated = self._newly_allocated, []
        return [sequence for sequence in allocated if sequence not in self._preempted_receivers]

    def take_preempted_receivers(self) -> list[Sequence]:
        """The receivers that were preempted since the last call. They have finished, and their router must
        start their hand-offs again. Call `take_allocated` first."""
        preempted, self._preempted_receivers = self._preempted_receivers, []
        return preempted

    def _shared_step(self, now: float) -> list[Chunk]:
        self._preempt_for_fairness(now)
        policy, preemptions = self.policy, self.num_preemptions
        num_receiving = sum(s.state is State.RECEIVING for s in self.running)
        max_chunks = policy.max_chunks(len(self.running) - num_receiving + len(self.waiting))
        step = StepBuilder(policy.max_batch_tokens, max_samples(policy.max_sequences), max_chunks)

        ready = [
            s
            for s in self.running
            if s.num_unscheduled == 1 and not (s.num_tokens_to_isolate or s.lacks_mask)
        ]
        budget = policy.budget(ready, self.running, now)

        for sequence in budget.streams:
            self._add_chunk(step, sequence, 1)
        seconds, least = budget.seconds, MIN_CHUNK
        has_place = len(self.running) < policy.max_sequences  # else ordering the waiting ones is wasted
        prompts = self._order([s for s in self._prompts() if has_place or s.has_blocks], now)
        for sequence in self._without_deferred(prompts, now) if has_place else prompts:
            if step.is_full or not (most := self._tokens_within(seconds, step, sequence, least)):
                break
            if sequence.is_waiting and preemptions == self.num_preemptions:  # else blocks are too scarce
                self._allocate(sequence, now)
                most = self._tokens_within(seconds, step, sequence, max(least, 1))  # past its cached prefix
            if sequence.is_decoding and step.chunks:  # a fork joins the next step, if that has time for it
                continue
            if not sequence.num_tokens_to_isolate and self._add_chunk(step, sequence, most):
                least = 0
                if not (sequence.num_unscheduled or budget.streams):  # now a first token waits for the step
                    seconds = min(seconds, policy.first_token_step)
        for sequence in budget.further_streams:
            if policy.cost_model.seconds(step.size.plus(sequence.num_scheduled, 1)) <= seconds:
                self._add_chunk(step, sequence, 1)
        for sequence in ready:  # if the chosen streams lack blocks, another must go on and free some
            if not step.chunks:
                self._add_chunk(step, sequence, 1)
        return step.chunks

    def _prompts(self) -> list[Sequence]:
        """The running sequences that lack several tokens, and the waiting ones."""
        return [*(s for s in self.running if s.num_unscheduled > 1), *self.waiting]

    def _order(self, prompts: list[Sequence], now: float) -> list[Sequence]:
        if len(prompts) < 2:
            return prompts
        return self._virtual_time.order(prompts, self.policy.late_prompts(prompts, self.running, now))

    def _tokens_within(self, seconds: float, step: StepBuilder, sequence: Sequence, least: int = 0) -> int:
        start, cost_model = sequence.num_scheduled, self.policy.cost_model
        return max(cost_model.tokens_within(seconds, step.size, start, step.tokens_left), least)

    def _without_deferred(self, sequences: Iterable[Sequence], now: float) -> Iterable[Sequence]:
        """The caller must try to allocate each waiting sequence that this gives."""
        if not self.waiting:
            return sequences
        sequences = (s for s in sequences if not (s.is_waiting and self._must_wait_for_prefix(s)))
        return self._shares().without_deferred(sequences, self._blocked, now - self.policy.overdue_after)

    def _preempt_for_fairness(self, now: float) -> None:
        """Makes room for the next waiting sequences, at the cost of running ones with a worse claim."""
        self._blocked = []
        if not self.waiting:
            return
        shares = self._shares()
        claims = [claim for claim in shares.best_claims() if not self._has_room(claim)]
        if not any(shares.goes_before(claim, s) for claim in claims for s in self.running):
            return
        waiting = self._order(list(self.waiting), now)
        for needy in shares.without_deferred(waiting, [], now - self.policy.overdue_after):
            if self._has_room(needy) or needy.request.awaits_look_up or self._must_wait_for_prefix(needy):
                return
            for victim in reversed(keep_order(self.running)):
                if not self.kv.is_pinned(victim) and shares.goes_before(needy, victim):
                    shares.remove(victim)
                    self._preempt(victim)
                    if self._has_room(needy):
                        break
            if not self._allocate(needy, now):
                self._blocked.append(needy)

    def _shares(self) -> FairShares:
        return FairShares(self.running, self.waiting, self.kv, self.policy.max_sequences)

    def _has_room(self, sequence: Sequence) -> bool:
        return len(self.running) < self.policy.max_sequences and self.kv.can_allocate(sequence)

    def _isolated_step(self) -> list[Chunk]:
        step = StepBuilder(self.policy.max_batch_tokens, max_samples(1), max_chunks=1)
        for sequence in [] if self._steps_in_flight else [s for s in self.running if s.num_tokens_to_isolate]:
            most = self._tokens_within(self.policy.longest_step, step, sequence, MIN_CHUNK)
            if self._add_chunk(step, sequence, most):
                self.isolated = sequence
                break
        return step.chunks

    def _add_chunk(self, step: StepBuilder, sequence: Sequence, max_tokens: int) -> bool:
        if sequence.state is not State.RUNNING or step.is_full:  # it may just have been preempted
            return False
        chunk = step.next_chunk(sequence, max_tokens)
        if chunk is None or not self._grow(sequence, chunk.stop):
            return False
        if chunk.is_decode and sequence.draft.tokens:
            longer = step.with_draft(chunk)
            chunk = longer if self.grow_for_draft(sequence, longer.stop) else chunk
        step.add(self._mark_scheduled(chunk))
        return True

    def _mark_scheduled(self, chunk: Chunk) -> Chunk:
        """Returns it with its plan for recurrent state, if the model has any."""
        s, new = chunk.sequence, range(chunk.sequence.num_scheduled, chunk.stop)
        s.num_scheduled = chunk.stop
        self.kv.pin(s)
        state = self.kv.plan_state(s, new, len(chunk.draft.tokens), leaving_for=len(self.running))
        return replace(chunk, state=state) if state else chunk

    def _allocate(self, sequence: Sequence, now: float) -> bool:
        if len(self.running) >= self.policy.max_sequences or sequence.request.awaits_look_up:
            return False
        if (cached := self.kv.allocate(sequence)) is None:
            return False
        sequence.num_computed = sequence.num_scheduled = cached
        is_hand_off = sequence.state is State.WAITING_TO_RECEIVE
        receives = is_hand_off or sequence.num_to_fetch > cached
        self._move(sequence, State.RECEIVING if receives else State.RUNNING)
        if not sequence.num_output:
            self._virtual_time.count_allocation(sequence, self._prompts(), now - self.policy.overdue_after)
        if is_hand_off:  # a prefill group will now compute its prompt
            self._virtual_time.advance(sequence, len(sequence.tokens) - cached)
        if sequence.request.num_cached_tokens is None:
            sequence.request.num_cached_tokens = cached
            self._newly_allocated.append(sequence)
        return True

    def _must_wait_for_prefix(self, sequence: Sequence) -> bool:
        """A prefix that many want is computed or fetched once, and the others then find it in the cache."""
        hashes, size = sequence.block_hashes, self.kv.block_size
        fetching = [s for s in self.running if s.state is State.RECEIVING and s.request.num_prefix_tokens]
        computing = (s for s in self.running if s.state is State.RUNNING and not s.is_decoding)
        leaders = [*fetching, *(s for s in computing if s.priority <= sequence.priority)]
        leaders = [s for s in leaders if s.block_hashes[:1] == hashes[:1]]
        if not (sequence.may_use_cache and (leaders or sequence.num_to_fetch)):
            return False
        cached = self.kv.num_cached(sequence)
        if sequence.num_to_fetch > cached and len(fetching) >= MAX_PREFIX_FETCHES:
            return True
        first_missing, end = slice(cached // size, cached // size + 1), cached + size
        return end < len(sequence.tokens) and any(
            s.num_computed < end and s.block_hashes[first_missing] == hashes[first_missing] for s in leaders
        )

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Gets it blocks for so many tokens, preempting others if it must. False if it has to wait."""
        while not self.kv.grow(sequence, num_tokens):
            order = keep_order(self.running)
            others = order[: order.index(sequence) : -1]  # none before it, so one sequence always advances
            victim = next((s for s in others if s.state is State.RUNNING and not self.kv.is_pinned(s)), None)
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, victim: Sequence) -> None:
        if victim.state is State.RECEIVING:
            self.finish(victim)
            self._preempted_receivers.append(victim)
            return
        self._start_again(victim)
        victim.request.num_preemptions += 1
        self.num_preemptions += 1

    def _start_again(self, sequence: Sequence) -> None:
        sequence.num_expected_hits = sequence.num_computed
        self._move(sequence, State.WAITING)
        sequence.num_computed = sequence.num_scheduled = sequence.num_draft_computed = 0

    def _mark_computed(self, sequence: Sequence, num_computed: int) -> None:
        self.kv.advance(sequence, sequence.num_computed, num_computed)
        sequence.num_computed = num_computed
        sequence.num_scheduled = max(sequence.num_scheduled, num_computed)

    def _accept_draft(self, sequence: Sequence, accepted: tuple[int, ...]) -> None:
        """The KV of the rejected tokens lies past the sequence's end, where the next step overwrites it."""
        sequence.tokens += accepted
        sequence.num_scheduled = len(sequence.tokens)

    def _append(self, sequence: Sequence, tokens: list[SampledToken], now: float) -> None:
        """Appends a token for each choice. The sequence keeps the first choice that continues, and each
        other one is forked. A fork finds the prompt's full blocks in the prefix cache."""
        if not tokens:
            return
        request, num_output = sequence.request, sequence.num_output + 1
        continuing = [token for token in tokens if not finish_reason(request.sampling, token.id, num_output)]
        if not continuing:
            self.finish(sequence)
            return
        for token in reversed(continuing[1:]):
            fork = Sequence(
                request, [token.choice], [*sequence.tokens, token.id], sequence.num_tokens_to_isolate
            )
            fork.block_hashes, fork.arrival_time = [*sequence.block_hashes], sequence.arrival_time
            fork.last_token_time, fork.priority = now, sequence.priority  # it may have been promoted
            self.add(fork)
        sequence.choices = [continuing[0].choice]
        sequence.tokens.append(continuing[0].id)
        sequence.grammar_mask, sequence.draft, sequence.last_token_time = None, NO_DRAFT, now

    def _move(self, sequence: Sequence, state: State) -> None:
        """Changes its state, and with it the queue that it is in and whether it keeps its blocks."""
        before, sequence.state = sequence.state, state
        assert state in TRANSITIONS[before], f"a sequence cannot go from {before.name} to {state.name}"
        if before in WITHOUT_BLOCKS:
            self.waiting.remove(sequence)
        elif before in WITH_BLOCKS and state not in WITH_BLOCKS:
            self.running.remove(sequence)
            self.kv.free(sequence)
        if state in WITH_BLOCKS and before not in WITH_BLOCKS:
            self.running.append(sequence)
        elif state in WITHOUT_BLOCKS and (sequence.num_output or before is State.RUNNING):
            self.waiting.appendleft(sequence)  # in the fair order, one that has begun wins a tie
        elif state in WITHOUT_BLOCKS:
            self.waiting.append(sequence)
