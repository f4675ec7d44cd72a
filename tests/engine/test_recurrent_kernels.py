"""The contract of a back end's recurrent layers: it must match their formulas, taken a token at a time."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kvbaton.common.model.cache import STATE_ROW
from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.specs import AttentionSpec, HeadNorm, RmsNorm, StepLimits
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.step import StateBatch
from tests.support.backends import (
    DEVICES,
    DTYPES,
    FP8,
    INTERPRETED,
    NATIVE,
    OfflineEngine,
    attend,
    batch_of,
    ints,
    make_backend,
)
from tests.support.mesh import fresh_prompt
from tests.support.recurrent import Chunk, Layer, Pool, assert_near
from tests.support.tiny import assert_parity

LIMITS = StepLimits(rows=128, samples=16, sequences=64, max_model_len=256)
SMALL = StepLimits(rows=8, samples=8, sequences=8, max_model_len=1024)  # one bucket
KINDS = ["delta", "mamba", "conv"]


@pytest.fixture(params=[*NATIVE, "torch", *DEVICES])
def backend(request):
    torch.manual_seed(0)
    return make_backend(request.param, threads=3, limits=LIMITS)


@pytest.mark.parametrize(("kind", "dtype", "taps"), list(zip(KINDS, DTYPES[::-1], (4, 2, 3), strict=True)))
def test_odd_sizes(backend, kind, dtype, taps):
    Pool(backend, Layer(kind, taps=taps), dtype).check_history()


@pytest.mark.parametrize(("kind", "value_size"), [("delta", 128), ("mamba", 64)])
def test_published_sizes(backend, kind, value_size):
    is_slow = backend.name == "xla" or (backend.name == "triton" and INTERPRETED)
    layer = Layer(kind, (0,) if is_slow else (0, 0), 128, value_size)
    Pool(backend, layer, torch.bfloat16, block_size=48, head_size=64).check_history(3 if is_slow else 70)


@pytest.mark.parametrize("name", [NATIVE[0], "torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_an_fp8_pool_holds_float32_states(name):
    Pool(make_backend(name, limits=LIMITS), Layer("mamba"), FP8).check_history(long=3)


def test_more_decodes_than_fit_one_pass(backend):
    pool = Pool(backend, Layer("conv", (0,)), torch.float32, blocks=35)
    for position in range(2):
        pool.check([Chunk(position, 1, block, [(1, block)]) for block in range(35)])


def test_identical_keys_without_decay(backend):
    """The chunked form inverts a matrix that is then all ones, whose powers are huge."""
    layer = Layer("delta")
    layer.recurrence.decay.zero_()
    inputs, keys = layer.inputs(70), sum(layer.widths[:2])
    inputs[:, :keys], inputs[:, -layer.heads :] = inputs[0, :keys].clone(), 20
    Pool(backend, layer, torch.bfloat16).check([Chunk(0, 70, 0, [(70, 0)])], inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_states_are_copied_in_pieces_in_any_order(backend, dtype):
    pool = Pool(backend, Layer("delta"), dtype, blocks=20)
    slots = np.random.default_rng(0).permutation(np.hstack([pool.slots(block, 0) for block in range(20)]))
    written = torch.randn(2, len(slots), STATE_ROW) * torch.logspace(-2, 6, len(slots))[:, None]
    for piece in (slice(7), slice(7, None)):
        pool.cache.write_state(slots[piece], range(2), written[:, piece].contiguous())
    pool.cache.read_state(slots[::-1].copy(), range(2), read := torch.empty_like(written))
    is_split = dtype != torch.float32 and backend.name in ("static", "xla")
    torch.testing.assert_close(read.flip(1), written, rtol=2**-16 * is_split, atol=1e-8 * is_split)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_ignores_what_a_page_held_before(backend, dtype):
    """One sequence computes all of its KV. The other's first tokens arrive in a transfer."""
    cache = Pool(backend, Layer("conv"), dtype, block_size=32).cache
    clean = make_backend("torch").kv_cache(cache.shape)
    attention = AttentionSpec(1, (0, 2), cos_sin_table(Rope(), 40, 64), None)
    received = torch.randn(1, 2, 19, 1, 40).to(dtype)
    for each in (cache, clean):
        each.write(ints(range(19)), range(1, 2), range(1), received)
    for step in [[(0, 5, [3, 1]), (19, 1, [0, 2])], [(5, 1, [3, 1]), (20, 15, [0, 2])]]:
        nothing = np.zeros((2, cache.shape.state.pages), np.int32)
        batch = replace(batch_of(step, 32), states=StateBatch(nothing, nothing[:0], ints([])))
        qkv = torch.randn(len(batch.tokens), 4 * 40)
        ours, expected = attend(backend, cache, qkv, attention, batch), clean.attend(qkv, attention, batch)
        torch.testing.assert_close(ours, expected, atol=1e-5 if dtype == torch.float32 else 6e-2, rtol=0)


@pytest.mark.parametrize(("group_heads", "first_head", "heads"), [(1, 0, 6), (3, 0, 6), (3, 2, 2), (6, 3, 3)])
def test_heads_are_normalised_with_their_group(backend, group_heads, first_head, heads):
    x, weight = torch.randn(19, 6, 21), torch.rand(heads * 21) + 0.5
    local = slice(first_head, first_head + heads)
    normed = F.rms_norm(x.view(19, -1, group_heads * 21), [group_heads * 21], eps=0.1).view_as(x)
    inputs = (backend.upload(each.clone()) for each in (x[:, local].flatten(1), x.square().sum(2)))
    ours = backend.normalize_heads(*inputs, HeadNorm(RmsNorm(weight, 0.1), 21, group_heads, first_head))
    assert_near(ours.cpu(), normed[:, local].flatten(1) * weight)


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("kind", KINDS)
def test_native_results_are_bit_identical_whatever_the_chunking(variant, kind):
    layer = Layer(kind, key_size=40, value_size=85)
    inputs, results = layer.inputs(100), []
    for threads, dtype, ends in [(1, torch.float32, [100]), (3, torch.bfloat16, [1, 2, 3, 20, 21, 90, 100])]:
        pool, outputs = Pool(make_backend(variant, threads), layer, dtype, blocks=2), []
        for start, end in pairwise([0, *ends]):  # with another sequence before it, and a wrong draft after it
            chunks = [Chunk(0, threads, 1, []), Chunk(start, end - start + 2, 0, [(end - start, 0)])]
            step = torch.cat([layer.inputs(threads), inputs[start:end], layer.inputs(2)])
            outputs.append(torch.cat(pool.run(chunks, step), 1)[threads:-2])
        results.append((torch.cat(outputs), pool.read(0)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("kernels", DEVICES)
@pytest.mark.parametrize("kind", ["qwen3_5", "granite4", "lfm2"])
def test_accelerator_parity_with_drafts_and_a_prefix_hit(tiny, kind, kernels):
    model, options = tiny(kind, num_hidden_layers=3), {"max_tokens": 8, "temperature": 0}
    first = fresh_prompt(18)
    prompts = [first, first[:16] + fresh_prompt(3), fresh_prompt(2)]
    plain = OfflineEngine(model, "torch").generate(*((prompt, options) for prompt in prompts))
    right = {len(prompt): each.token_ids for prompt, each in zip(prompts, plain, strict=True)}

    def draft_for(sequence):
        """Wholly right, or wrong at its end, or none."""
        done, rest = sequence.num_output, right[len(sequence.request.prompt)][sequence.num_output :]
        return {1: rest[:2], 4: [*rest[:1], 0]}.get(done, ())

    engine, starts = OfflineEngine(model, make_backend(kernels, limits=SMALL), batch_tokens=8), []
    outputs, run = engine.generate((first, options)), engine.runner.run
    engine.runner.run = lambda step: starts.append(set(step.batch.start_positions)) or run(step)
    outputs += engine.generate(*((prompt, options) for prompt in prompts[1:]), draft_for=draft_for)
    assert starts[0] == {0, 16}
    for prompt, generated in zip(prompts, outputs, strict=True):
        assert_parity(model, prompt, generated)
