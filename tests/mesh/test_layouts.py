"""Any prefill layout feeds any decode layout, with real rank processes."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvbaton.common.model.files import ModelFiles
from tests.support.gpt_oss import write_mxfp4_experts
from tests.support.mesh import EXACT, Mesh, fresh_prompt
from tests.support.quantized import assert_integer_parity, write_grouped
from tests.support.tiny import HYBRIDS, REAL_MODEL, assert_half_precision_parity, assert_parity, assert_scores

pytestmark = pytest.mark.slow
HAND_OFF = ["--remote-prefill", "always", "--max-batch-tokens", 48, "--kv-blocks", 64]
NINE_AND_THREE = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}


@pytest.mark.parametrize(
    ("kind", "overrides", "flags"),
    [
        ("llama2", {}, "--prefill-tp 4"),
        ("qwen2", {}, "--decode-tp 4 --decode-block-size 32"),
        ("qwen3_moe", {}, "--prefill-tp 2 --decode-tp 4 --kv-transport grpc"),
        ("mixtral", {"sliding_window": 24}, "--prefill-tp 3 --decode-tp 2 --prefill-block-size 48"),
        ("llama3", NINE_AND_THREE, "--tensor-parallel-size 2 --kernels torch"),
        ("smollm3", {}, "--prefill-pp 2"),
        ("granitemoe", {}, "--prefill-tp 2 --decode-pp 2"),
        ("gemma3", {}, "--prefill-pp 2 --decode-tp 2"),
        ("phi4", {}, "--prefill-tp 3"),
        ("yarn", {}, "--prefill-pp 2 --decode-pp 3 --kv-transport tcp"),
        ("llama3", NINE_AND_THREE, "--prefill-tp 2 --prefill-pp 2 --decode-pp 3"),
        ("glm4_moe", {}, "--tp 2 --prefill-expert-parallel"),
        ("minimax_m2", {}, "--prefill-tp 3 --decode-tp 2 -ep"),  # two ranks have each KV head of its norm
        ("gemma4", {}, "--prefill-tp 3 --decode-block-size 32"),
        ("gemma4_moe", {}, "--prefill-pp 2 --decode-tp 2 --kv-transport tcp"),
        ("gemma4_unified", {}, "--decode-pp 2 --prefill-block-size 48"),
        ("deepseek_v3", {}, "--prefill-tp 3 --kv-transport grpc"),
        ("glm4_moe_lite", {}, "--decode-tp 2 --decode-block-size 32"),
        ("deepseek_v32", {}, "--prefill-pp 2"),
        ("glm_moe_dsa", {}, "--prefill-tp 2 --decode-pp 2"),
        ("qwen3_5", {}, "--prefill-tp 2 --decode-block-size 32"),
        ("qwen3_5_moe", {}, "--decode-tp 3 --expert-parallel --kv-transport grpc"),
        ("qwen3_next", {}, "--prefill-tp 2 --decode-pp 2 --prefill-block-size 48"),
        (
            "granite4_moe",
            {},
            "--prefill-tp 3 --decode-tp 2 --decode-expert-parallel",
        ),  # its norm spans the ranks
        ("nemotron_h", {}, "--prefill-tp 4 --decode-pp 3"),  # a stage has no attention, and one no mixer
        ("lfm2", {}, "--prefill-pp 2 --decode-tp 2 --kv-transport tcp"),
    ],
)
def test_parity_between_layouts(tiny, kind, overrides, flags):
    # States need room, and a draft that is rejected in part would be computed twice.
    for_states = ["--kv-blocks", 1024, "--draft-tokens", 0] if kind in HYBRIDS else []
    with Mesh(tiny(kind, **overrides), *HAND_OFF, *for_states, *flags.split()) as mesh:
        prompts = [fresh_prompt(length) for length in (1, 17, 150, 64)]
        with ThreadPoolExecutor(4) as pool:
            done = list(
                pool.map(lambda prompt: mesh.client.generate(prompt, max_tokens=12, **EXACT), prompts)
            )
        for prompt, completion in zip(prompts, done, strict=True):
            assert_parity(mesh.model, prompt, completion.choices[0])
        assert mesh.computed("decode") == 4 * 11  # so no prompt was recomputed
        assert mesh.received(transport=flags.partition("--kv-transport ")[2] or "shared_memory")

        shaped = EXACT | {"ignore_eos": False, "echo": True, "top_logprobs": 2, "regex": "[a-f]{6}"}
        (choice,) = mesh.client.generate(prompts[2], **shaped).choices
        assert re.fullmatch("[a-f]{6}", choice.text)
        assert_scores(mesh.model, prompts[2] + choice.token_ids, choice.echo.tokens + choice.tokens, 2)

        # Nearly uniform, so every rank's last tokens are drawn, and any padding would be.
        drawn = mesh.client.generate(prompts[0], n=64, max_tokens=8, temperature=1e3, ignore_eos=True, seed=0)
        assert 250 < max(token for choice in drawn.choices for token in choice.token_ids) < 259
        for group in mesh.groups():
            ranks = group["tp"] * group["pp"]
            assert len(group["pids"]) == ranks + (ranks > 1)
            sums = "" if group["tp"] == 1 else "gloo" if "torch" in flags else "shared memory"
            assert {rank["all_reduce"] for rank in group["ranks"]} == {sums}
        mesh.assert_clean()


def test_whole_quantized_experts_give_the_same_bits_alone_in_a_batch_and_in_either_pool(tiny, tmp_path):
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    quantized, plain = write_grouped(tiny("glm4_moe"), tmp_path, awq)
    with Mesh(quantized, *HAND_OFF, "--tp", 2, "--expert-parallel") as mesh:

        def generate(prompt, salt, tokens=12):
            return mesh.client.generate(prompt, max_tokens=tokens, cache_salt=salt, **EXACT).choices[0]

        assert [group["expert_parallel"] for group in mesh.groups()] == [True, True]
        prompts = [fresh_prompt(length) for length in (70, 1, 30, 100)]
        alone = generate(prompts[0], "alone")
        assert_integer_parity(plain, prompts[0], alone)
        with ThreadPoolExecutor(4) as pool:
            batched, *_ = pool.map(generate, prompts, "abcd")
        assert (batched.token_ids, batched.logprobs) == (alone.token_ids, alone.logprobs)
        # As after a failover, the tokens that were decoded are now prefilled.
        assert generate(prompts[0] + alone.token_ids[:7], "rest", 5).logprobs == alone.logprobs[7:]


def test_gpt_oss_in_mxfp4_with_slices_that_cut_its_groups(tiny, tmp_path):
    quantized, plain = write_mxfp4_experts(tiny("gpt_oss"), tmp_path)
    with Mesh(quantized, *HAND_OFF, "--tp", 2, "--decode-expert-parallel") as mesh:
        (choice,) = mesh.client.generate(prompt := list(range(100)), max_tokens=12, **EXACT).choices
        assert_parity(plain, prompt, choice)
        assert mesh.computed("decode") == 11


@pytest.mark.parametrize("narrow", ["prefill", "decode"])
def test_kv_dtypes_differ_along_with_the_layouts(tiny, narrow):
    with Mesh(
        tiny(), *HAND_OFF, "--prefill-tp", 2, "--decode-pp", 2, f"--{narrow}-kv-dtype", "float16"
    ) as mesh:
        (choice,) = mesh.client.generate(prompt := fresh_prompt(100), max_tokens=40, **EXACT).choices
        assert_half_precision_parity(mesh.model, prompt, choice, torch.float16)
        assert mesh.received() == 100 * 5 * 2 * 16 * (2 if narrow == "prefill" else 4)


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_the_real_model_gives_the_unsharded_text(executor):
    layout = ["--prefill-tp", 2, "--decode-pp", 2, "--executor", executor]
    with Mesh(REAL_MODEL, "--dtype", "float32", *layout) as mesh:
        prompt = mesh.client.tokenize([{"role": "user", "content": "Why is the sky blue?"}])
        assert_parity(REAL_MODEL, prompt, mesh.client.generate(prompt, max_tokens=24, **EXACT).choices[0])
        assert mesh.received()
        whole = 4 * ModelFiles.open(REAL_MODEL).config.parameters
        assert all(rank["weight_bytes"] < 0.7 * whole for group in mesh.groups() for rank in group["ranks"])


def test_a_later_turn_pulls_its_prefix_from_a_decode_group_with_another_layout(tiny):
    flags = ["--decode-tp", 2, "--decode-block-size", 48, "--kv-blocks", 256, "--remote-prefill", "always"]
    with Mesh(tiny("qwen2"), *flags, "--prefill-max-batch-tokens", 8) as mesh:  # so that computing is slow
        prompt = fresh_prompt(20)
        prompt += mesh.client.generate(prompt, max_tokens=1000, **EXACT).choices[0].token_ids
        done = mesh.client.generate(prompt, max_tokens=10, **EXACT)
        assert_parity(mesh.model, prompt, done.choices[0])
        assert (done.usage.cached_tokens, mesh.group("prefill")["peer_hit_tokens"]) == (1008, 992)
        mesh.assert_clean()
