"""Lowers the ragged attention kernel for a TPU, with a rank's arguments. Nothing is compiled or run."""

import math
from functools import partial

import jax
import pytest
import torch
from torch_xla.experimental.pallas_kernels.ragged_paged_attention_v2 import ragged_paged_attention

from kvbaton.common.model.attention import Attention
from kvbaton.common.model.matrices import TpRank
from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, PageShape, StepLimits
from kvbaton.engine.kernels.xla.ragged import VMEM_LIMITS, RaggedKvCache
from kvbaton.engine.models.rope import cos_sin_table
from tests.support.backends import attend, batch_of, make_backend

pytestmark = pytest.mark.xla
LIMITS = StepLimits(rows=64, samples=64, sequences=128, max_model_len=16384)
# A published model of each family: its query heads, KV heads, head size and sliding window.
MODELS = {
    "Llama 2 7B": (32, 32, 128, None),
    "Llama 3 8B, Mixtral, Qwen3 8B, Granite 8B": (32, 8, 128, None),
    "Mistral 7B": (32, 8, 128, 4096),
    "Qwen2.5 7B": (28, 4, 128, None),
    "Qwen3 30B-A3B": (32, 4, 128, None),
    "Gemma 3 12B": (16, 8, 256, 1024),
    "Phi-3 mini": (32, 32, 96, 2047),
    "Phi-4": (40, 10, 128, None),
    "SmolLM2 360M": (15, 5, 64, None),
    "SmolLM3": (16, 4, 128, None),
    "Qwen3.5 9B": (16, 4, 256, None),
}


def shapes_of(query_heads, kv_heads, head_size, window):
    """Of every rank's attention, at each TP."""
    attention = Attention(query_heads * head_size, query_heads, kv_heads, head_size, None)
    ranks = (TpRank(rank, tp) for tp in (1, 2, 4, 8) for rank in range(tp))
    return {(attention.head_starts(rank), head_size, window) for rank in ranks}


def check_lowering(q, pages, *metadata, **options):
    """Stands in for torch_xla's wrapper of the kernel."""
    arrays = [
        jax.ShapeDtypeStruct(t.shape, str(t.dtype).removeprefix("torch.")) for t in (q, pages, *metadata)
    ]
    kernel = partial(ragged_paged_attention, vmem_limit_bytes=min(VMEM_LIMITS.values()), **options)
    traced = jax.jit(kernel).trace(*arrays)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    (inner,) = traced.jaxpr.eqns
    (call,) = (each for each in inner.params["jaxpr"].eqns if each.primitive.name == "pallas_call")
    # After five scalar arguments come the queries, the pool in HBM, the output, and the scratch buffers.
    queries, _, out, kv, _, *sums = (each.aval for each in call.params["jaxpr"].invars[5:])
    vmem = sum(map(tiled_bytes, [queries, queries, out, out, kv, *sums]))
    assert vmem < 0.75 * min(VMEM_LIMITS.values())  # the rest is for the compiler's temporaries
    return q


def tiled_bytes(buffer):
    """At most, in tiles of 8 by 128 words."""
    *outer, rows, columns = buffer.shape
    words = math.ceil(rows * buffer.dtype.itemsize / 32) * 8
    return math.prod(outer) * words * math.ceil(columns / 128) * 128 * 4


def lower(head_starts, head_size, window, dtype, block_size=16, rows=64):
    heads, backend = len(head_starts) - 1, make_backend("static")
    shape = CacheShape((PageShape(1, heads, head_size),), 64 * block_size, dtype, block_size)
    cache = RaggedKvCache(backend.device, shape, LIMITS, check_lowering)
    attention = AttentionSpec(0, head_starts, cos_sin_table(Rope(), head_size, rows), window, None, None)
    qkv = torch.zeros(rows, (head_starts[-1] + 2 * heads) * head_size)
    attend(backend, cache, qkv, attention, batch_of([(0, rows, range(-(-rows // block_size)))], block_size))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("model", MODELS)
def test_every_rank_s_attention_lowers_and_fits_the_smallest_vector_memory(model, dtype):
    for shape in shapes_of(*MODELS[model]):
        lower(*shape, dtype)


@pytest.mark.parametrize("block_size", [32, 48, 128, 1024])
def test_so_does_each_block_size_and_the_smallest_step(block_size):
    lower(tuple(range(0, 33, 4)), 128, None, torch.bfloat16, block_size, rows=1)


def test_float16_does_not_lower():
    with pytest.raises(AssertionError) as caught:
        lower((0, 4), 128, None, torch.float16)
    assert caught.traceback[-1].name == "fold_on_2nd_minor"
