import asyncio
import threading

from kvbaton.common.grammars import Grammars
from kvbaton.common.model_files import ModelFiles
from kvbaton.engine.core.grammar_masks import GrammarMasks
from tests.support.engine import new_scheduler, new_sequence


async def test_a_slow_or_broken_grammar_holds_up_only_its_own_sequence(tiny):
    class Slow(Grammars):
        def matcher(self, grammar):
            assert "slow" not in grammar or may_end.wait(30)
            return super().matcher(grammar)

    may_end, woken = threading.Event(), asyncio.Semaphore(0)
    masks, scheduler = (
        GrammarMasks(Slow(ModelFiles.open(str(tiny()))), woken.release),
        new_scheduler(9, 16, 64, 8),
    )
    rules = ('"slow"', "(", '"quick"')
    slow, broken, quick = sequences = [new_sequence([1], max_tokens=9, grammar=f"start: {r}") for r in rules]
    for sequence in sequences:
        scheduler.add(sequence)
    for sequence in scheduler.take_needing_masks():
        masks.start(sequence)
    for _ in range(2):
        await woken.acquire()
    assert [chunk.sequence for chunk in scheduler.schedule()] == [quick]
    assert [sequence for sequence, _ in masks.take_failures()] == [broken]
    may_end.set()
    await woken.acquire()
    assert [chunk.sequence for chunk in scheduler.schedule()] == [slow]
    assert int.from_bytes(slow.grammar_mask, "little") == 1 << ord("s")
