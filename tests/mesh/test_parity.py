"""Parity with transformers through real services, with the KV shown to have moved."""

import pytest
import torch

from kvbaton.kvtransfer.puller import TRANSPORTS
from tests.support.mesh import EXACT, Mesh, fresh_prompt
from tests.support.tiny import KINDS, assert_half_precision_parity, assert_parity, oracle

pytestmark = pytest.mark.slow
HAND_OFF = ["--remote-prefill", "always", "--max-batch-tokens", 48, "--kv-blocks", 64]


def kv_bytes(model, tokens, itemsize=4):
    attention = oracle(model).model.layers[0].self_attn
    return tokens * 5 * 2 * attention.k_proj.out_features * itemsize


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_family_over_each_transport(tiny, kind, transport):
    sizes = ["--decode-block-size", 32] if transport == "grpc" else ["--prefill-block-size", 48]
    with Mesh(
        tiny(kind), *HAND_OFF, *sizes, "--kv-transport", transport.replace("shared_memory", "auto")
    ) as mesh:
        for prompt in map(fresh_prompt, (3, 150)):
            assert_parity(mesh.model, prompt, mesh.client.generate(prompt, max_tokens=24, **EXACT).choices[0])
        assert mesh.received(transport=transport) == mesh.received() == kv_bytes(mesh.model, 153)
        assert mesh.total("decode", "kvbaton_computed_tokens_total") == 2 * 23
        mesh.assert_clean()


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [("bfloat16", []), ("float16", []), ("bfloat16", ["--decode-kv-dtype", "float32", "--kernels", "torch"])],
)
def test_half_precision(tiny, dtype, flags):
    with Mesh(tiny(), *HAND_OFF, "--dtype", dtype, *flags) as mesh:
        prompt = fresh_prompt(100)
        (choice,) = mesh.client.generate(
            prompt, max_tokens=60, seed=1, ignore_eos=True, logprobs=True
        ).choices
        assert_half_precision_parity(mesh.model, prompt, choice, getattr(torch, dtype))
        assert mesh.received() == kv_bytes(mesh.model, 100, itemsize=2)
