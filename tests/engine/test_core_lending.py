"""Thread pools that share a core table. Its cores are unpinned, so Linux also preempts their tasks."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvbaton.engine.devices.core_shares import Right
from kvbaton.engine.devices.core_table import UNPINNED, CoreTable, RankCores
from tests.support.backends import NATIVE, QUANTIZATIONS, OfflineEngine, native_backend
from tests.support.mesh import fresh_prompt

FORBIDDEN, BORROWABLE, OWNED = Right
LEASE = np.dtype({"names": ["holder", "expires"], "formats": ["u4", "i8"], "offsets": [0, 8], "itemsize": 64})
NEVER = 2**62
ANOTHER_RANK = 99


def table_of(*rights):
    table, segment = CoreTable.create([UNPINNED] * len(rights[0]), [0] * len(rights[0]))
    segment.close()
    table.rights[: len(rights)] = rights
    return table


def engine_on(table, row, model, dtype=torch.float32):
    return OfflineEngine(
        model,
        native_backend(NATIVE[0], RankCores(table, row), 256, dtype if dtype in QUANTIZATIONS else "none"),
        dtype,
    )


def generate(engine, prompt, tokens=12):
    options = {"max_tokens": tokens, "temperature": 1.5, "cache_salt": str(random.random())}
    return engine.generate((prompt, options), (prompt[:70], options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, "int8", "int4"])
def test_results_are_bit_identical_while_cores_change_hands(tiny, dtype):
    model, prompt, rng = tiny("qwen3", intermediate_size=1500), fresh_prompt(300), random.Random(0)
    expected = generate(OfflineEngine(model, NATIVE[0], dtype, threads=1), prompt)
    table = table_of([OWNED, *[BORROWABLE] * 5], [*[BORROWABLE] * 5, OWNED])

    def repeat(engine):
        return [generate(engine, prompt) for _ in range(10)]

    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(repeat, engine_on(table, row, model, dtype)) for row in (0, 1)]
        while not all(run.done() for run in runs):
            table.rights[rng.randrange(2), rng.randrange(1, 5)] = rng.choice(list(Right))
            time.sleep(0.0005)
    assert [run.result() for run in runs] == [[expected] * 10] * 2


def test_only_a_core_that_is_idle_or_whose_holder_is_dead_is_borrowed(tiny):
    table = table_of([OWNED, BORROWABLE, BORROWABLE, BORROWABLE, FORBIDDEN])
    leases = table.leases.view(LEASE)
    leases[2], leases[3] = (ANOTHER_RANK, 1), (ANOTHER_RANK, NEVER)
    engine = engine_on(table, 0, tiny())
    while not (leases["expires"][:3] > 1).all():  # each rises when the core is taken
        generate(engine, fresh_prompt(200))
    assert leases[3:].tolist() == [(ANOTHER_RANK, NEVER), (0, 0)]


def test_an_owner_never_waits_for_a_frozen_borrower(tiny):
    table = table_of([OWNED])
    table.leases.view(LEASE)[0] = ANOTHER_RANK, NEVER
    assert len(generate(engine_on(table, 0, tiny()), fresh_prompt(100))[0].token_ids) == 12
