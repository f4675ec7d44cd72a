"""Native attention over several segments, which sequences may share and threads may divide."""

import pytest
import torch

from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, PageShape
from kvbaton.engine.models.rope import cos_sin_table
from tests.support.backends import FP8, NATIVE, attend, batch_of, ints, make_backend

CONTEXT = 1900
# Each is (the earlier sequence that it forks from, at which position, its first position in the step, rows).
SEQUENCES = [
    (None, 0, 1790, 3),
    (None, 0, 600, 1),
    (0, 1536, 1536, 1),
    (1, 512, 1023, 2),
    (0, 300, 1300, 1),
    (0, 1790, 1790, 1),
    (None, 0, 7, 1),
    (4, 1100, 1100, 4),
    (1, 600, 750, 35),
    (0, 200, 260, 1),
    (0, 520, 520, 2),
]


def forked_tables(block_size):
    blocks = -(-CONTEXT // block_size)
    tables = torch.randperm(len(SEQUENCES) * blocks).view(-1, blocks).tolist()
    for table, (parent, position, *_) in zip(tables, SEQUENCES, strict=True):
        if parent is not None:
            table[: position // block_size] = tables[parent][: position // block_size]
    return tables


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize(
    ("dtype", "atol", "head_starts", "size", "block_size", "window"),
    [
        (torch.bfloat16, 2e-2, (0, 3, 6), 64, 16, None),
        (torch.bfloat16, 2e-2, (0, 1), 32, 48, 770),
        (torch.float32, 2e-5, (0, 2, 7, 8), 24, 16, 1200),
        (torch.float16, 2e-3, (0, 53), 16, 512, None),
        (FP8, 2e-2, (0, 2), 80, 16, 100),
    ],
)
def test_a_row_has_the_same_bits_alone_as_with_rows_that_share_its_prefix(
    variant, dtype, atol, head_starts, size, block_size, window
):
    torch.manual_seed(0)
    heads, tables = len(head_starts) - 1, forked_tables(block_size)
    slots, sinks = len(tables) * len(tables[0]) * block_size, torch.randn(head_starts[-1]) + 4
    shape = CacheShape((PageShape(1, heads, size, 2, head_starts[1]),), slots, dtype, block_size)
    layer = AttentionSpec(
        0, head_starts, cos_sin_table(Rope(), size, CONTEXT), window, sinks=sinks, stores=False
    )
    stored = torch.randn(1, 2, slots, heads, size).to(dtype)

    def attention_on(backend):
        cache = backend.kv_cache(shape)
        cache.write(ints(range(slots)), range(1), range(heads), stored)
        return lambda q, chunks: attend(backend, cache, q, layer, batch_of(chunks, block_size))

    chunks = [(start, rows, table) for (*_, start, rows), table in zip(SEQUENCES, tables, strict=True)]
    lone_rows = [(start + row, 1, table) for start, rows, table in chunks for row in range(rows)]
    q = 2 * torch.randn(len(lone_rows), head_starts[-1] * size)
    alone = attention_on(make_backend(variant, threads=1))
    expected = torch.cat([alone(row[None], [chunk]) for row, chunk in zip(q, lone_rows, strict=True)])
    torch.testing.assert_close(expected, attention_on(make_backend("torch"))(q, chunks), atol=atol, rtol=0)
    for together in alone, attention_on(make_backend(variant, threads=5)):
        assert torch.equal(together(q, chunks), expected)
        assert torch.equal(together(q.flip(0), lone_rows[::-1]), expected.flip(0))
