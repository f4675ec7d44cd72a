import asyncio
import threading

from kvbaton.common.grammars import Grammars
from kvbaton.common.job import Job, Sampling
from kvbaton.common.model_files import ModelFiles
from kvbaton.engine.core.grammar_masks import GrammarMasks
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.kv.block_pool import BlockPool


async def test_a_slow_or_broken_grammar_holds_up_only_its_own_sequence(tiny):
    class Slow(Grammars):
        def matcher(self, grammar):
            assert "slow" not in grammar or may_end.wait(30)
            return super().matcher(grammar)

    may_end, woken, failures = threading.Event(), asyncio.Semaphore(0), []
    guides, scheduler = (
        GrammarMasks(Slow(ModelFiles.open(str(tiny()))), woken.release),
        Scheduler(BlockPool(9), 16, 64, 8),
    )
    jobs = [Job(0, (1,), Sampling(9, 0, grammar=f"start: {rule}")) for rule in ('"slow"', "(", '"quick"')]
    slow, _, quick = sequences = [Sequence(job, [0], [1]) for job in jobs]
    for sequence in sequences:
        scheduler.add(sequence)
        guides.follow(sequence, failures.append)
    for _ in range(2):
        await woken.acquire()
    assert ([chunk.sequence for chunk in scheduler.schedule()], len(failures)) == ([quick], 1)
    may_end.set()
    await woken.acquire()
    assert [chunk.sequence for chunk in scheduler.schedule()] == [slow]
    assert int.from_bytes(slow.mask, "little") == 1 << ord("s")
