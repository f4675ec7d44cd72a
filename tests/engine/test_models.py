import copy

import pytest
import torch

from tests.support.backends import DEVICES, DTYPES, NATIVE, Offline
from tests.support.mesh import fresh_prompt
from tests.support.tiny import KINDS, REAL_MODEL, assert_half_precision_parity, assert_parity, oracle


@torch.no_grad()
def test_the_tiny_models_notice_swapped_kv_heads(tiny):
    model, prompt = oracle(tiny()), torch.tensor([fresh_prompt(40)])
    swapped = copy.deepcopy(model)
    attention = swapped.model.layers[-1].self_attn
    for weights in (attention.k_proj.weight, attention.v_proj.weight):
        weights.copy_(weights.roll(len(weights) // 2, 0))
    assert not torch.equal(model(prompt).logits.argmax(-1), swapped(prompt).logits.argmax(-1))


@pytest.mark.parametrize("kernels", [*NATIVE, "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_parity_with_transformers(tiny, kind, kernels):
    prompt = fresh_prompt(150)
    (made,) = Offline(tiny(kind), kernels, chunk=64).generate((prompt, {"max_tokens": 20, "temperature": 0}))
    assert_parity(tiny(kind), prompt, made)


@pytest.mark.parametrize("kernels", DEVICES)
@pytest.mark.parametrize("kind", ["llama2", "qwen2", "qwen3"])
def test_a_device_has_parity_as_sequences_come_and_go(tiny, kind, kernels):
    """Streams alone are padded and replayed from a recording, and prompts share steps with them."""
    requests = [(fresh_prompt(n), {"max_tokens": m, "temperature": 0}) for n, m in [(5, 7), (70, 4), (1, 6)]]
    model = tiny(kind, num_hidden_layers=2, **({"max_window_layers": 1} if kind == "qwen2" else {}))
    answers = Offline(model, kernels, chunk=48).generate(*requests)
    for (prompt, _), made in zip(requests, answers, strict=True):
        assert_parity(model, prompt, made)


@pytest.mark.parametrize("kernels", [*NATIVE, "torch", *DEVICES])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parity_in_half_precision(tiny, dtype, kernels):
    prompt = fresh_prompt(50)
    model, tokens = (tiny("qwen3", num_hidden_layers=2), 20) if kernels == "triton" else (tiny("qwen3"), 60)
    (made,) = Offline(model, kernels, dtype).generate((prompt, {"max_tokens": tokens}))
    assert_half_precision_parity(model, prompt, made, dtype)


def assert_the_same_however_computed(model, kernels, dtype, tokens):
    options = {"max_tokens": tokens, "temperature": 1.5, "top_k": 50, "top_p": 0.95, "frequency_penalty": 0.3}
    request, others = (fresh_prompt(140), options), [(fresh_prompt(n), options) for n in (1, 77, 30)]
    alone = Offline(model, kernels, dtype, threads=1)
    (expected,) = alone.generate(request)
    assert alone.generate(request) == [expected]  # from the prefix cache

    crowded = Offline(model, kernels, dtype, threads=3, block_size=48, chunk=37)
    assert crowded.generate(*others[:2], request, others[2])[2] == expected

    cramped = Offline(model, kernels, dtype, threads=2, blocks=14, chunk=500)
    assert cramped.generate(others[1], request)[1] == expected
    assert cramped.scheduler.preemptions

    # What was decoded above is a prefill here.
    (rest,) = Offline(model, kernels, dtype, block_size=128).generate((*request, expected.token_ids[:-5]))
    assert (rest.token_ids, rest.logprobs) == (expected.token_ids[-5:], expected.logprobs[-5:])


@pytest.mark.parametrize("kernels", NATIVE)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8])
@pytest.mark.parametrize("kind", ["mistral", "qwen3"])
def test_results_are_bit_identical_whatever_the_batch_chunk_block_or_threads(tiny, kind, dtype, kernels):
    assert_the_same_however_computed(tiny(kind), kernels, dtype, tokens=40)


@pytest.mark.slow
def test_the_real_model_is_bit_identical_too():
    assert_the_same_however_computed(REAL_MODEL, NATIVE[0], torch.bfloat16, tokens=24)
