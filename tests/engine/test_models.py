import copy
import random

import pytest
import torch

from kvbaton.common.model.files import ModelFiles
from tests.support.backends import DEVICES, DTYPES, NATIVE, NATIVE_PARAMS, QUANTIZATIONS, OfflineEngine
from tests.support.mesh import fresh_prompt
from tests.support.tiny import KINDS, REAL_MODEL, assert_half_precision_parity, assert_parity, oracle

ON_DEVICES = [
    pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen3_5_moe", "nemotron_h", "lfm2", "gpt_oss")
]


@torch.no_grad()
def test_swapping_kv_heads_changes_a_tiny_models_output(tiny):
    model, prompt = oracle(tiny()), torch.tensor([fresh_prompt(40)])
    swapped = copy.deepcopy(model)
    attention = swapped.model.layers[-1].self_attn
    for weights in (attention.k_proj.weight, attention.v_proj.weight):
        weights.copy_(weights.roll(len(weights) // 2, 0))
    assert not torch.equal(model(prompt).logits.argmax(-1), swapped(prompt).logits.argmax(-1))


@pytest.mark.parametrize("kind", KINDS)
def test_the_specifications_count_every_matrix(tiny, kind):
    named = oracle(tiny(kind)).named_parameters()
    theirs = sum(weights.numel() for name, weights in named if weights.dim() > 1 and "bias" not in name)
    assert ModelFiles.open(str(tiny(kind))).config.parameters == theirs


@pytest.mark.parametrize("kernels", [*NATIVE_PARAMS, "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_parity_with_transformers(tiny, kind, kernels):
    prompt = fresh_prompt(150)
    (generated,) = OfflineEngine(tiny(kind), kernels, batch_tokens=64).generate(
        (prompt, {"max_tokens": 20, "temperature": 0})
    )
    assert_parity(tiny(kind), prompt, generated)


@pytest.mark.parametrize("kernels", DEVICES)
@pytest.mark.parametrize("kind", ["llama2", "qwen2", "qwen3", "phi4", "gemma3", "qwen3_moe", *ON_DEVICES])
def test_accelerator_parity_as_sequences_join_and_leave_the_batch(tiny, kind, kernels):
    """Covers decode-only steps, which are padded and replayed from a graph, and steps mixed with prefill."""
    requests = [(fresh_prompt(n), {"max_tokens": m, "temperature": 0}) for n, m in [(5, 7), (70, 4), (1, 6)]]
    layers = 3 if kind == "nemotron_h" else 2
    model = tiny(kind, num_hidden_layers=layers, **({"max_window_layers": 1} if kind == "qwen2" else {}))
    outputs = OfflineEngine(model, kernels, batch_tokens=48).generate(*requests)
    for (prompt, _), generated in zip(requests, outputs, strict=True):
        assert_parity(model, prompt, generated)


@pytest.mark.parametrize("kernels", DEVICES[1:])
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("gemma4", {"layer_types": ("full_attention",) * 2, "num_kv_shared_layers": 1}),
        ("gemma4_moe", {}),
        ("glm_moe_dsa", {"index_topk": 6, "index_topk_pattern": "FS"}),
    ],
)
def test_cuda_parity_of_the_families_that_static_shapes_lack(tiny, kind, overrides, kernels):
    requests = [(fresh_prompt(n), {"max_tokens": m, "temperature": 0}) for n, m in [(2, 5), (11, 3)]]
    model = tiny(kind, num_hidden_layers=2, **overrides)
    outputs = OfflineEngine(model, kernels, batch_tokens=8).generate(*requests)
    for (prompt, _), generated in zip(requests, outputs, strict=True):
        assert_parity(model, prompt, generated)


@pytest.mark.parametrize("kernels", DEVICES)
def test_accelerator_parity_with_drafts(tiny, kernels):
    model, options = tiny("qwen3", num_hidden_layers=2), {"max_tokens": 12, "temperature": 0}
    requests = [(fresh_prompt(n), options) for n in (5, 14)]
    plain = OfflineEngine(model, "torch").generate(*requests)
    right = {len(prompt): each.token_ids for (prompt, _), each in zip(requests, plain, strict=True)}

    def draft_for(sequence):
        return [*right[len(sequence.request.prompt)][sequence.num_output :][:2], 0]

    outputs = OfflineEngine(model, kernels).generate(*requests, draft_for=draft_for)
    for (prompt, _), generated in zip(requests, outputs, strict=True):
        assert_parity(model, prompt, generated)


@pytest.mark.parametrize("kernels", [*NATIVE_PARAMS, "torch", *DEVICES])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parity_in_half_precision(tiny, dtype, kernels):
    prompt = fresh_prompt(50)
    model, tokens = (tiny("qwen3", num_hidden_layers=2), 20) if kernels == "triton" else (tiny("qwen3"), 60)
    (generated,) = OfflineEngine(model, kernels, dtype).generate((prompt, {"max_tokens": tokens}))
    assert_half_precision_parity(model, prompt, generated, dtype)


def assert_batch_invariant(model, kernels, dtype, tokens):
    options = {"max_tokens": tokens, "temperature": 1.5, "top_k": 50, "top_p": 0.95, "frequency_penalty": 0.3}
    request, others = (fresh_prompt(140), options), [(fresh_prompt(n), options) for n in (1, 77, 30)]
    alone = OfflineEngine(model, kernels, dtype, threads=1)
    (expected,) = alone.generate(request)
    assert alone.generate(request) == [expected]  # from the prefix cache

    batched = OfflineEngine(model, kernels, dtype, threads=3, block_size=48, batch_tokens=37)
    assert batched.generate(*others[:2], request, others[2])[2] == expected

    def preempt_halfway(sequence):
        """A full pool does that too, but not with sliding windows, since they free blocks."""
        if sequence.num_output == tokens // 2 and sequence.has_blocks:
            preempting.scheduler._preempt(sequence)
        return ()

    preempting = OfflineEngine(model, kernels, dtype, threads=2, blocks=14, batch_tokens=500)
    assert preempting.generate(others[1], request, draft_for=preempt_halfway)[1] == expected
    assert preempting.scheduler.num_preemptions

    def draft_for(sequence):
        right = expected.token_ids[sequence.num_output : -1][: random.randrange(9)]
        return [token if random.random() < 0.8 else 0 for token in right]

    random.seed(0)
    assert alone.generate(request, draft_for=draft_for) == [expected]

    # The tokens that were decoded above are prefilled here.
    (rest,) = OfflineEngine(model, kernels, dtype, block_size=128).generate(
        (*request, expected.token_ids[:-5])
    )
    assert (rest.token_ids, rest.logprobs) == (expected.token_ids[-5:], expected.logprobs[-5:])


@pytest.mark.parametrize("kernels", NATIVE_PARAMS)
@pytest.mark.parametrize("dtype", [*DTYPES, *QUANTIZATIONS, "fp8"])
@pytest.mark.parametrize("kind", ["mistral", "qwen3"])
def test_results_are_bit_identical_whatever_the_batch_chunk_block_or_threads(tiny, kind, dtype, kernels):
    assert_batch_invariant(tiny(kind), kernels, dtype, tokens=40)


@pytest.mark.parametrize("kernels", NATIVE_PARAMS)
@pytest.mark.parametrize(
    ("kind", "dtype"), [("qwen3_moe", torch.bfloat16), ("glm4_moe", "int8"), ("minimax_m2", "int4")]
)
def test_experts_are_bit_identical_too(tiny, kind, dtype, kernels):
    assert_batch_invariant(tiny(kind), kernels, dtype, tokens=40)


@pytest.mark.parametrize("kernels", NATIVE_PARAMS)
@pytest.mark.parametrize(
    ("kind", "dtype"), [("qwen3_5_moe", torch.bfloat16), ("nemotron_h", "int4"), ("lfm2", "int8")]
)
def test_recurrent_layers_are_bit_identical_too(tiny, kind, dtype, kernels):
    assert_batch_invariant(tiny(kind), kernels, dtype, tokens=40)


@pytest.mark.parametrize("kernels", NATIVE_PARAMS)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("gemma4", "int8"),
        ("gpt_oss", torch.bfloat16),
        ("deepseek_v3", torch.bfloat16),
        ("glm_moe_dsa", "fp8"),
    ],
)
def test_the_other_kinds_of_attention_are_bit_identical_too(tiny, kind, dtype, kernels):
    assert_batch_invariant(tiny(kind), kernels, dtype, tokens=40)


@pytest.mark.slow
def test_the_real_model_is_bit_identical_too():
    assert_batch_invariant(REAL_MODEL, NATIVE[0], torch.bfloat16, tokens=24)
