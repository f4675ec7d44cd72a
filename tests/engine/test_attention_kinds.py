"""The contract of test_kernels.py, for sinks, shared KV, pages of several shapes and latent attention."""

from dataclasses import replace

import pytest
import torch

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.specs import AttentionSpec, CachedVector, CacheShape, PageShape, RmsNorm
from kvbaton.engine.models.rope import cos_sin_table
from tests.support.backends import DEVICES, FP8, NATIVE, attend, batch_of, ints, make_backend

EVERY_KIND = [*NATIVE, *DEVICES[1:]]  # not the back ends with static shapes
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 4e-2, FP8: 4e-2}
reference = make_backend("torch")


@pytest.fixture(params=[*NATIVE, *DEVICES])
def backend(request):
    torch.manual_seed(0)
    return make_backend(request.param, threads=3)


def random_norm(size):
    return RmsNorm(torch.rand(size) + 0.5, 1e-6)


def batches(steps, tables):
    """Two sequences. A step has each one's first position and rows."""
    pages = torch.randperm(2 * tables * 10).view(2, tables, 10).tolist()
    return [batch_of([(*chunk, *own) for chunk, own in zip(step, pages, strict=True)], 16) for step in steps]


def assert_same_attention(backend, shape, layers):
    ours, plain = backend.kv_cache(shape), reference.kv_cache(shape)
    for batch in batches([[(0, 37), (0, 1)], [(37, 1), (1, 18)]], shape.tables):
        for layer in layers:
            _, heads, size, *_ = shape.pages[layer.table]
            qkv = torch.randn(len(batch.tokens), (layer.head_starts[-1] + 2 * heads * layer.stores) * size)
            expected, tolerance = plain.attend(qkv, layer, batch), TOLERANCE[shape.dtype]
            torch.testing.assert_close(
                attend(backend, ours, qkv, layer, batch), expected, atol=tolerance, rtol=0
            )


def test_sinks_a_norm_of_values_and_a_layer_that_shares_kv(backend):
    norms, sinks = (random_norm(24), random_norm(24)), torch.tensor([-200.0, 0.0, 3.0, 200.0, 1.0])
    first = AttentionSpec(1, (0, 3, 5), cos_sin_table(Rope(), 24, 64), 20, *norms, sinks=sinks, v_norm=True)
    shape = CacheShape((PageShape(2, 2, 24, queries_per_kv=3),), 320, torch.float32)
    assert_same_attention(backend, shape, [first, replace(first, k_norm=None, sinks=None, stores=False)])


@pytest.mark.parametrize("backend", EVERY_KIND, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pages_of_several_shapes_share_a_pool(backend, dtype):
    wide = AttentionSpec(0, (0, 2), cos_sin_table(Rope(), 512, 64), None)
    narrow = AttentionSpec(2, (0, 1, 2), cos_sin_table(Rope(), 80, 64), 20, table=1)
    shape = CacheShape((PageShape(1, 1, 512, queries_per_kv=2), PageShape(3, 2, 80)), 640, dtype)
    assert_same_attention(backend, shape, [wide, narrow, replace(narrow, layer=0)])


@pytest.mark.parametrize("backend", ["torch", *EVERY_KIND], indirect=True)
@pytest.mark.parametrize("planes", [1, 2])
def test_pages_of_several_shapes_are_copied_in_the_wire_layout(backend, planes):
    pages = PageShape(3, 1, 10, planes), PageShape(2, planes, 14, planes)
    cache, order = backend.kv_cache(CacheShape(pages, 96, torch.bfloat16)), torch.randperm(6).view(2, 3)
    written = []
    for table, (layers, heads, size, *_) in enumerate(pages):
        slots = ints((order[table, :, None] * 16 + torch.arange(16)).flatten().tolist())
        wire = torch.randn(layers, planes, 48, heads, size).bfloat16()
        cache.write(slots, range(layers), range(heads), wire, table)
        written.append((slots, wire))
    for table, (slots, wire) in enumerate(written):
        part = torch.empty(wire[1:, :, 5:].shape, dtype=wire.dtype)
        cache.read(slots[5:], range(1, len(wire)), range(wire.shape[3]), part, table)
        assert torch.equal(part, wire[1:, :, 5:])


@pytest.mark.parametrize("backend", EVERY_KIND, indirect=True)
@pytest.mark.parametrize(
    ("dtype", "heads", "rank", "top_k"),
    [
        (torch.float32, 70, 20, 30),
        (torch.float32, 3, 150, None),
        (torch.bfloat16, 20, 512, None),
        (torch.float16, 5, 36, None),
        (FP8, 2, 36, 30),
    ],
)
def test_latent_attention(backend, dtype, heads, rank, top_k):
    cos_sin, width = cos_sin_table(Rope(), 8, 160), rank + 8 + 24
    latent = CachedVector(0, 1, range(rank + 8), cos_sin, random_norm(rank))
    key = CachedVector(0, 1, range(rank + 8, width), cos_sin, random_norm(24), torch.randn(24))
    shape = CacheShape((PageShape(2, 1, width, 1, heads),), 320, dtype)
    caches, earlier = (backend.kv_cache(shape), reference.kv_cache(shape)), torch.randn(2, 1, 320, 1, width)
    for cache in caches:
        cache.write(ints(range(320)), range(2), range(1), earlier.to(dtype))

    def run(backend, cache, batch, inputs):
        batch = cache.prepare(batch)
        x, k, index_q, weights, q, q_rope = (backend.upload(each.clone()) for each in inputs)
        cache.store_vector(x, latent, batch)
        cache.store_vector(k, key, batch)
        selected = top_k and cache.select_tokens(index_q, weights, key, top_k, batch)
        return cache.attend_latent(q, q_rope, latent, rank**-0.5, selected, batch).cpu().float()

    for batch in batches([[(0, 3), (147, 4)], [(29, 1), (63, 1)]], 1):
        widths = rank + 8, 24, 30 * 24, 30, heads * rank, heads * 8
        inputs = [torch.randn(len(batch.tokens), each) for each in widths]
        ours, expected = (
            run(*each, batch, inputs) for each in zip((backend, reference), caches, strict=True)
        )
        torch.testing.assert_close(ours, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("variant", NATIVE)
def test_of_tokens_with_equal_scores_the_earliest_are_selected(variant):
    key = CachedVector(0, 0, range(8), cos_sin_table(Rope(), 2, 16), random_norm(8))
    cache = make_backend(variant).kv_cache(CacheShape((PageShape(1, 1, 8, 1),), 16, torch.float32))
    for q in (torch.zeros(1, 8), torch.full((1, 8), torch.nan)):
        selected = cache.select_tokens(q, torch.ones(1, 1), key, 4, batch_of([(9, 1, [0])], 16))
        assert selected.view(torch.int32).tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("backend", EVERY_KIND, indirect=True)
@pytest.mark.parametrize("rows", [1, 300])
def test_each_head_has_its_own_matrix(backend, rows):
    weights, x = torch.randn(3, 33, 70).mT, torch.randn(rows, 3 * 33)
    expected = torch.cat([head @ own.T for head, own in zip(x.chunk(3, 1), weights, strict=True)], 1)
    ours = backend.head_matrices(weights)(backend.upload(x))
    torch.testing.assert_close(ours.cpu(), expected, atol=1e-4, rtol=0)


def test_a_back_end_with_static_shapes_refuses_what_it_lacks():
    backend = make_backend("static")
    with pytest.raises(KvbatonError, match="has KV of several shapes"):
        backend.kv_cache(CacheShape((PageShape(1, 1, 32), PageShape(2, 1, 16)), 16, torch.float32))
    with pytest.raises(KvbatonError, match="has latent attention"):
        backend.head_matrices(torch.ones(1, 1, 1))
