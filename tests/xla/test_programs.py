"""What must hold of XLA for a TPU to be fast, checked on XLA's CPU device."""

import random
from functools import partial

import pytest
import torch
import torch_xla
from torch_xla.debug import metrics
from torch_xla.experimental import custom_kernel

from kvbaton.common.model_config import Rope
from kvbaton.engine.kernels.interface import Attention, CacheShape, Limits, Norm
from kvbaton.engine.kernels.xla.backend import XlaBackend, XlaCommunicator
from kvbaton.engine.kernels.xla.ragged import RaggedCache
from kvbaton.engine.models.rope import rotation_table
from tests.support.backends import LIMITS, Offline, attend, batch_of, ints, make_backend, xla_device
from tests.support.mesh import fresh_prompt
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.xla
SMALL = Limits(rows=32, draws=32, sequences=8, context=1024)


def count(metric):
    return (metrics.metric_data(metric) or [0])[0]


def test_after_warm_up_nothing_compiles_and_a_step_fetches_only_its_tokens(tiny):
    engine, rng = Offline(tiny(), make_backend("xla", limits=SMALL), chunk=32), random.Random(0)
    engine.runner.warm_up(16, lambda *_: None)
    run, fetches = engine.runner.run, []

    def counted(step):
        before = count("TransferFromDeviceTime")
        sampled = run(step)
        fetches.append(count("TransferFromDeviceTime") - before - bool(sampled.tokens))
        return sampled

    engine.runner.run, options = (
        counted,
        [{}, {"temperature": 0}, {"top_p": 0.9}, {"repetition_penalty": 1.2}],
    )
    metrics.clear_all()
    requests = [
        (
            fresh_prompt(rng.choice([1, 3, 10, 40, 40, 300])),
            {"max_tokens": rng.randint(1, 8), **rng.choice(options)},
        )
        for _ in range(200)
    ]
    for first in range(0, 200, 25):
        assert all(made.token_ids for made in engine.generate(*requests[first : first + 25]))
    slots, wire = ints(range(100)), torch.zeros(2, 2, 100, 1, 8)
    fetched = count("TransferFromDeviceTime")
    engine.cache.read(slots, range(1, 3), range(1, 2), wire)
    engine.cache.write(slots, range(1, 3), range(1, 2), wire)
    assert count("TransferFromDeviceTime") > fetched > 200
    assert (count("CompileTime"), set(fetches)) == (0, {0})
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]  # ran on the host


def test_kv_is_updated_in_place(tiny):
    def addresses():
        xla_device().wait()
        return [torch_xla._XLAC._unsafe_buffer_pointer(layer) for layer in engine.cache.layers]

    engine = Offline(tiny(), "xla")
    engine.generate((fresh_prompt(20), {"max_tokens": 2}))
    before = addresses()
    engine.generate((fresh_prompt(20), {"max_tokens": 3}))
    assert addresses() == before


def test_all_the_layers_as_one_program_have_parity(tiny):
    """As on a TPU, whose kernel makes the shapes few enough for it."""

    class Whole(XlaBackend):
        compile = XlaBackend.as_one_program

    engine = Offline(tiny("qwen3"), Whole(xla_device(), SMALL, None), chunk=32)
    for prompt in map(fresh_prompt, (20, 25)):
        metrics.clear_all()
        (made,) = engine.generate((prompt, {"max_tokens": 10, "temperature": 0}))
        assert_parity(tiny("qwen3"), prompt, made)
    assert (count("CompileTime"), count("ExecuteTime") < 10 * 8) == (0, True)


def test_xlas_collectives_trace_and_run_in_a_world_of_one():
    communicator, (residual, part) = XlaCommunicator(xla_device()), torch.randn(2, 4, 6)
    for _ in range(2):
        assert torch.equal(
            communicator.add_to(*map(xla_device().upload, (residual, part))).cpu(), residual + part
        )
        assert torch.equal(communicator.gather(part, (6,)).cpu(), part)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("head_starts", "head_size", "block_size", "window", "stored"),
    [
        ((0, 3, 6, 9), 64, 16, None, (8, 128)),
        ((0, 2, 3), 128, 32, 40, (4, 128)),
        ((0, 4), 160, 128, None, (2, 256)),
    ],
)
def test_the_tpu_kernels_arguments_give_the_right_result_in_its_reference(
    dtype, head_starts, head_size, block_size, window, stored
):
    def kernel(q, pages, *plan, **options):
        assert (pages.shape[1:], q.dtype) == ((block_size, *stored), pages.dtype)
        assert [(t.dtype, *t.shape[:1]) for t in plan] == [(torch.int32, n) for n in (64, 64, 65, 1)]
        out = reference(q, pages, *plan, **options)
        return torch.cat([out, q[len(out) :]])  # the kernel also returns the rows of padding

    # Without its wrapper, which asks for jax although this path uses none.
    reference = partial(custom_kernel.ragged_paged_attention.__wrapped__, use_kernel=False)
    torch.manual_seed(0)
    heads, blocks, backend = len(head_starts) - 1, -(-150 // block_size), make_backend("static")
    norms = [Norm(torch.rand(head_size) + 0.5, 1e-6) for _ in range(2)]
    attention = Attention(1, head_starts, rotation_table(Rope(), head_size, 150), window, *norms)
    shape = CacheShape(2, heads, head_size, 3 * blocks * block_size, dtype, block_size)
    ours, plain = RaggedCache(backend.device, shape, LIMITS, kernel), make_backend("torch").kv_cache(shape)
    tables = torch.randperm(3 * blocks).view(3, -1).tolist()
    for step in [[(0, 100), (0, 1), (0, 17)], [(100, 49), (1, 1), (17, 47)], [(149, 1), (2, 1), (64, 1)]]:
        batch = batch_of([(*chunk, table) for chunk, table in zip(step, tables, strict=True)], block_size)
        qkv = torch.randn(len(batch.tokens), (head_starts[-1] + 2 * heads) * head_size)
        expected, atol = plain.attend(qkv, attention, batch), 1e-5 if dtype == torch.float32 else 6e-2
        torch.testing.assert_close(attend(backend, ours, qkv, attention, batch), expected, atol=atol, rtol=0)
    wires = torch.zeros(2, 1, 2, 16, heads, head_size, dtype=dtype)
    for cache, wire in zip((ours, plain), wires, strict=True):  # a transfer sees none of the padding
        cache.read(ints(range(16)) + tables[0][0] * block_size, range(1, 2), range(heads), wire)
    torch.testing.assert_close(*wires)
