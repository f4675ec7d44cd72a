import asyncio
from functools import partial
from unittest.mock import Mock

from kvbaton.common import grammars
from kvbaton.common.grammars import Grammars, Guess, Vocabulary
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.sandbox.pool import TooCostly
from kvbaton.engine.core.grammar_masks import GrammarMasks
from kvbaton.simulation.mesh import wait_until
from tests.support.engine import new_scheduler, new_sequence
from tests.support.sandboxed import FaultyGrammars


async def test_a_slow_broken_or_crashing_grammar_holds_up_only_its_own_sequence(tiny, open_sandbox):
    sandbox = open_sandbox(partial(FaultyGrammars, Vocabulary.read(ModelFiles.open(str(tiny())))))
    woken, scheduler = asyncio.Semaphore(0), new_scheduler(9, 16, 64, 8)
    masks, rules = (
        GrammarMasks(sandbox, scheduler.sequences_of, woken.release),
        ('"slow"', "(", '"crash"', '"quick"', '"heavy"'),
    )
    sequences = [new_sequence([1], max_tokens=9, grammar=f"start: {rule}") for rule in rules]
    _, broken, crashing, quick, heavy = sequences
    for sequence in sequences:
        scheduler.add(sequence)
    assert scheduler.schedule() == []
    masks.update(scheduler.running)
    for _ in range(4):
        await woken.acquire()
    assert [chunk.sequence for chunk in scheduler.schedule()] == [quick, heavy]
    assert any(session.level == 1 for session in sandbox.sessions)
    assert int.from_bytes(quick.grammar_mask, "little") == 1 << ord("q")
    failures = {request: isinstance(error, TooCostly) for request, error in masks.take_failures()}
    assert failures == {broken.request: False, crashing.request: True}
    masks.update([])
    await wait_until(lambda: not sandbox.sessions, 5)


def test_no_matcher_is_copied_once_the_time_for_drafts_is_up(tiny, monkeypatch):
    """Copies for many choices could pass the sandbox's time limit."""
    monkeypatch.setattr(grammars, "MAX_DRAFT_SECONDS", 0)
    own = Grammars(Vocabulary.read(ModelFiles.open(str(tiny()))))
    own.begin(grammar := 'start: "abc"')
    matcher = Mock(wraps=own.matcher(grammar))
    monkeypatch.setattr(own, "matcher", lambda _: matcher)
    assert own.advance({0: []}, {0: Guess((), 4)})[0][1] == []
    matcher.deep_copy.assert_not_called()
