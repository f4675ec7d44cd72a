"""Parity with transformers through real services, with the KV shown to have moved."""

from itertools import cycle, product

import pytest
import torch
from transformers import DynamicCache

from tests.support.in_process import InProcessMesh
from tests.support.mesh import EXACT, fresh_prompt
from tests.support.tiny import (
    HYBRIDS,
    KINDS,
    OTHER_CACHES,
    REAL_MODEL,
    assert_half_precision_parity,
    assert_parity,
    oracle,
)

pytestmark = pytest.mark.slow
TRANSPORTS = ("shared_memory", "tcp", "grpc")  # NIXL runs only in network namespaces: see tests/launch
HAND_OFF = {"remote_prefill": "always", "max_batch_tokens": 48, "kv_blocks": 64}
PLAIN_KV = [kind for kind in KINDS if kind not in HYBRIDS | OTHER_CACHES]  # test_layouts.py has the others


def kv_bytes(model, tokens, itemsize=4, block_sizes=(16,)):
    """A layer with a window hands off the blocks that its window has at the last block boundary."""
    theirs, total = oracle(model), 0
    for layer in DynamicCache(config=theirs.config).layers:
        window = layer.sliding_window if layer.is_sliding else tokens
        starts = (max((tokens - 1) // size * size - window + 1, 0) // size * size for size in block_sizes)
        total += tokens - max(starts)
    channels = theirs.config.num_key_value_heads * theirs.model.layers[0].self_attn.head_dim
    return total * 2 * channels * itemsize


@pytest.mark.parametrize(
    ("kind", "transport"),
    [*product(PLAIN_KV[:5], TRANSPORTS), *zip(PLAIN_KV[5:], cycle(TRANSPORTS))],
)
def test_each_family_and_each_transport(tiny, kind, transport):
    """The first five families run over every transport. To save time, the others take one each in turn."""
    pool, block_size = ("decode", 32) if transport == "grpc" else ("prefill", 48)
    settings = {f"{pool}_block_size": block_size, "kv_transport": transport.replace("shared_memory", "auto")}
    with InProcessMesh(tiny(kind), **HAND_OFF, **settings) as mesh:
        # Not random: if two experts' logits tie within rounding, transformers may pick the other one.
        for prompt in ([7, 8, 9], list(range(150))):
            assert_parity(mesh.model, prompt, mesh.client.generate(prompt, max_tokens=24, **EXACT).choices[0])
        expected = sum(kv_bytes(mesh.model, n, block_sizes=(16, block_size)) for n in (3, 150))
        assert mesh.received(transport=transport) == mesh.received() == expected
        assert mesh.computed("decode") == 2 * 23
        mesh.assert_clean()


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("bfloat16", {}), ("float16", {}), ("bfloat16", {"decode_kv_dtype": "float32", "kernels": "torch"})],
)
def test_half_precision(tiny, dtype, settings):
    with InProcessMesh(tiny(), dtype=dtype, **HAND_OFF, **settings) as mesh:
        prompt = fresh_prompt(100)
        (choice,) = mesh.client.generate(
            prompt, max_tokens=60, seed=1, ignore_eos=True, logprobs=True
        ).choices
        assert_half_precision_parity(mesh.model, prompt, choice, getattr(torch, dtype))
        assert mesh.received() == kv_bytes(mesh.model, 100, itemsize=2)


@pytest.mark.parametrize(
    ("kind", "values"), [("glm_moe_dsa", 5 * (40 + 8) + 3 * 16), ("gemma4", 2 * 2 * (16 + 32 + 16))]
)
def test_only_latents_and_a_layer_s_own_kv_are_handed_off(tiny, kind, values):
    with InProcessMesh(tiny(kind), **HAND_OFF) as mesh:
        assert_parity(mesh.model, [7] * 9, mesh.client.generate([7] * 9, max_tokens=4, **EXACT).choices[0])
        assert mesh.received() == 9 * values * 4


def test_the_real_model_in_float32():
    with InProcessMesh(REAL_MODEL, dtype="float32", kv_blocks=64) as mesh:
        prompt = mesh.client.tokenize([{"role": "user", "content": "Why is the sky blue?"}])
        assert_parity(REAL_MODEL, prompt, mesh.client.generate(prompt, max_tokens=24, **EXACT).choices[0])
        assert mesh.received()
