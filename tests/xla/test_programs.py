"""Properties that a TPU needs in order to be fast, checked on XLA's CPU device."""

import random
from functools import partial

import pytest
import torch
import torch_xla
from torch_xla.debug import metrics
from torch_xla.experimental import custom_kernel

from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, PageShape, RmsNorm, StepLimits
from kvbaton.engine.kernels.xla.backend import XlaBackend, XlaCommunicator
from kvbaton.engine.kernels.xla.ragged import RaggedKvCache
from kvbaton.engine.models.rope import cos_sin_table
from tests.support.backends import (
    LIMITS,
    OfflineEngine,
    attend,
    batch_of,
    check_block_tables,
    ints,
    make_backend,
    xla_device,
)
from tests.support.mesh import fresh_prompt
from tests.support.recurrent import Layer, Pool
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.xla
SMALL = StepLimits(rows=32, samples=32, sequences=8, max_model_len=1024)


def count(metric):
    return (metrics.metric_data(metric) or [0])[0]


def test_after_warm_up_nothing_compiles_and_a_step_fetches_only_its_tokens(tiny):
    engine, rng = OfflineEngine(tiny(), make_backend("xla", limits=SMALL), batch_tokens=32), random.Random(0)
    engine.runner.warm_up(16, lambda *_: None)
    run, fetches = engine.runner.run, []

    def counted(step):
        before = count("TransferFromDeviceTime")
        sampled = run(step)
        fetches.append(count("TransferFromDeviceTime") - before - bool(sampled.tokens))
        return sampled

    engine.runner.run = counted
    options = [{}, {"temperature": 0}, {"top_p": 0.9}, {"repetition_penalty": 1.2}]
    metrics.clear_all()
    requests = [
        (
            fresh_prompt(rng.choice([1, 3, 10, 40, 40, 300])),
            {"max_tokens": rng.randint(1, 8), **rng.choice(options)},
        )
        for _ in range(200)
    ]
    for first in range(0, 200, 25):
        assert all(generated.token_ids for generated in engine.generate(*requests[first : first + 25]))
    slots, wire = ints(range(100)), torch.zeros(2, 2, 100, 1, 8)
    fetched = count("TransferFromDeviceTime")
    engine.cache.read(slots, range(1, 3), range(1, 2), wire)
    engine.cache.write(slots, range(1, 3), range(1, 2), wire)
    assert count("TransferFromDeviceTime") > fetched > 200
    assert (count("CompileTime"), set(fetches)) == (0, {0})
    # An aten:: counter marks an operation that fell back to the host.
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]


def test_a_hybrid_compiles_nothing_after_warm_up_and_updates_its_state_in_place(tiny):
    """With a TPU's padded pages and its `compile`. Attention is left out: its reference cannot be traced."""
    limits = StepLimits(rows=16, samples=16, sequences=8, max_model_len=1024)
    backend = XlaBackend(xla_device(), limits, lambda q, *arguments, **options: q * 2)
    engine = OfflineEngine(tiny("qwen3_5", num_hidden_layers=3), backend, torch.bfloat16, batch_tokens=16)
    engine.runner.warm_up(16, lambda *_: None)
    before = addresses(engine.cache)
    metrics.clear_all()
    requests = [(fresh_prompt(length), {"max_tokens": 6}) for length in (1, 2, 3, 14, 40)]
    engine.generate(*requests, draft_for=lambda sequence: [0] * (sequence.num_output % 3))
    assert addresses(engine.cache) == before
    slots, wire = ints(range(100)), torch.zeros(1, 100, 64)
    engine.cache.read_state(slots, range(1), wire)
    engine.cache.write_state(slots, range(1), wire)
    assert count("CompileTime") == 0
    assert not [name for name in metrics.counter_names() if name.startswith("aten::")]


def test_state_fits_pages_whose_heads_are_padded():
    backend = make_backend("static")
    make_cache = partial(RaggedKvCache, backend.device, limits=LIMITS, kernel=ragged_reference)
    Pool(backend, Layer("delta"), torch.bfloat16, make_cache=make_cache).check_history()


def addresses(cache):
    xla_device().wait()
    return [torch_xla._XLAC._unsafe_buffer_pointer(layer) for layer in cache.layers]


def test_kv_is_updated_in_place(tiny):
    engine = OfflineEngine(tiny(), "xla")
    engine.generate((fresh_prompt(20), {"max_tokens": 2}))
    before = addresses(engine.cache)
    engine.generate((fresh_prompt(20), {"max_tokens": 3}))
    assert addresses(engine.cache) == before


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3"])
def test_all_the_layers_as_one_program_have_parity(tiny, adapter, kind):
    """A TPU runs this way, because its ragged attention kernel needs only a few shapes."""

    class OneProgramBackend(XlaBackend):
        compile = XlaBackend.as_one_program

    model, backend = tiny(kind, num_hidden_layers=2), OneProgramBackend(xla_device(), SMALL, None)
    lora = adapter(model, target_modules=["q_proj", "o_proj"])
    engine = OfflineEngine(model, backend, batch_tokens=32, lora=[lora])
    for id, (prompt, expected) in enumerate([(fresh_prompt(20), model), (fresh_prompt(25), (model, lora))]):
        metrics.clear_all()
        (generated,) = engine.generate((prompt, {"max_tokens": 10, "temperature": 0, "adapter": id}))
        assert_parity(expected, prompt, generated)
    programs_in_a_step = 6 + (kind == "gemma3")  # it also scales its embeddings
    assert (count("CompileTime"), count("ExecuteTime") < 10 * programs_in_a_step) == (0, True)


def test_xlas_collectives_trace_and_run_in_a_world_of_one():
    communicator, (residual, part) = XlaCommunicator(xla_device()), torch.randn(2, 4, 6)
    for _ in range(2):
        assert torch.equal(
            communicator.add_to(*map(xla_device().upload, (residual, part))).cpu(), residual + part
        )
        assert torch.equal(communicator.gather(part, (6,)).cpu(), part)


def ragged_reference(q, *arguments, **options):
    # Unwrapped, because the wrapper requires jax although this path does not use it.
    out = custom_kernel.ragged_paged_attention.__wrapped__(q, *arguments, **options, use_kernel=False)
    return torch.cat([out, q[len(out) :]])  # the kernel also returns the rows of padding


def test_ragged_attention_uses_a_layer_s_own_table_and_no_block_before_its_window():
    backend = make_backend("static")
    make_cache = partial(RaggedKvCache, backend.device, limits=LIMITS, kernel=ragged_reference)
    check_block_tables(backend, make_cache, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("head_starts", "head_size", "block_size", "window", "stored"),
    [
        ((0, 3, 6, 9), 64, 16, None, (8, 128)),
        ((0, 2, 3), 128, 32, 40, (4, 128)),
        ((0, 1, 2), 128, 16, None, (4, 128)),
        ((0, 4), 160, 128, None, (2, 256)),
    ],
)
def test_ragged_attention_arguments_are_correct_for_the_tpu_kernels_reference(
    dtype, head_starts, head_size, block_size, window, stored
):
    def kernel(q, pages, *metadata, **options):
        assert (pages.shape[1:], q.dtype) == ((block_size, *stored), pages.dtype)
        assert [(t.dtype, *t.shape[:1]) for t in metadata] == [(torch.int32, n) for n in (64, 64, 65, 1)]
        return ragged_reference(q, pages, *metadata, **options)

    torch.manual_seed(0)
    heads, blocks, backend = len(head_starts) - 1, -(-150 // block_size), make_backend("static")
    norms = [RmsNorm(torch.rand(head_size) + 0.5, 1e-6) for _ in range(2)]
    attention = AttentionSpec(1, head_starts, cos_sin_table(Rope(), head_size, 150), window, *norms)
    shape = CacheShape((PageShape(2, heads, head_size),), 3 * blocks * block_size, dtype, block_size)
    ours, plain = RaggedKvCache(backend.device, shape, LIMITS, kernel), make_backend("torch").kv_cache(shape)
    tables = torch.randperm(3 * blocks).view(3, -1).tolist()
    for step in [[(0, 100), (0, 1), (0, 17)], [(100, 49), (1, 1), (17, 47)], [(149, 1), (2, 1), (64, 1)]]:
        batch = batch_of(
            [(*batch_tokens, table) for batch_tokens, table in zip(step, tables, strict=True)], block_size
        )
        qkv = torch.randn(len(batch.tokens), (head_starts[-1] + 2 * heads) * head_size)
        expected, atol = plain.attend(qkv, attention, batch), 1e-5 if dtype == torch.float32 else 6e-2
        torch.testing.assert_close(attend(backend, ours, qkv, attention, batch), expected, atol=atol, rtol=0)
    wires = torch.zeros(2, 1, 2, 16, heads, head_size, dtype=dtype)
    for cache, wire in zip((ours, plain), wires, strict=True):  # a transfer must not include padding
        cache.read(ints(range(16)) + tables[0][0] * block_size, range(1, 2), range(heads), wire)
    torch.testing.assert_close(*wires)
