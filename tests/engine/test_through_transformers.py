"""Families that have no row, computed by transformers' code over our cache and matrices."""

import gc
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.olmo2 import modeling_olmo2

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import config_fingerprint, differences
from kvbaton.common.model.transformers_config import TransformersConfig, transformers_config
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.planning.group_plan import plan_group
from tests.support.backends import NATIVE
from tests.support.mesh import fresh_prompt, weight_files_of
from tests.support.quantized import write_copy
from tests.support.through_transformers import (
    WITHOUT_ROW,
    TransformersEngine,
    describe_in_this_process,
    write_model,
)
from tests.support.tiny import assert_half_precision_parity, assert_parity, chosen, oracle, oracle_logprobs

GREEDY = {"temperature": 0, "ignore_eos": True}
NOT_REPLAYED = ("gptj", "olmoe", "qwen2_moe")


@pytest.fixture(autouse=True)
def _no_new_process(monkeypatch):
    describe_in_this_process(monkeypatch)


def assert_chunked_and_batched_parity(model, engine):
    requests = [(list(range(n, 2 * n)), GREEDY | {"max_tokens": m}) for n, m in [(5, 7), (110, 12), (1, 6)]]
    for (prompt, _), generated in zip(requests, engine.generate(*requests), strict=True):
        assert_parity(model, prompt, generated)


def change_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


@pytest.mark.parametrize("family", WITHOUT_ROW)
def test_parity_with_transformers(tmp_path, family):
    model = write_model(tmp_path, family)
    config, engine = ModelFiles.open(str(model)).config, TransformersEngine(model, NATIVE[0])
    assert isinstance(config, TransformersConfig)
    assert config.parameters == pytest.approx(oracle(model).num_parameters(), rel=0.01)
    assert bool(engine.runner.recordings) == (family not in NOT_REPLAYED)
    assert_chunked_and_batched_parity(model, engine)


@pytest.mark.parametrize(("kind", "kernels"), [("gemma3", "torch"), ("mixtral", NATIVE[0])])
def test_a_family_that_has_a_row_can_be_served_so_too(tiny, kind, kernels):
    assert_chunked_and_batched_parity(tiny(kind), TransformersEngine(tiny(kind), kernels))


def test_half_precision_and_quantization(tmp_path):
    model, prompt, options = write_model(tmp_path, "gpt2"), fresh_prompt(60), {"max_tokens": 60}
    (generated,) = TransformersEngine(model, NATIVE[0], "bfloat16").generate((prompt, options))
    assert_half_precision_parity(model, prompt, generated, torch.bfloat16)
    (generated,) = TransformersEngine(model, NATIVE[0], quantization="int8").generate((prompt, options))
    exact = chosen(oracle_logprobs(model, prompt, generated.token_ids), generated.token_ids)
    assert 1e-4 < (torch.tensor(generated.logprobs) - exact).abs().mean() < 0.05


def test_groups_share_the_packed_weights_and_let_go_of_the_checkpoint(tmp_path):
    gc.collect()
    model, before = write_model(tmp_path, "qwen2_moe"), weight_files_of(os.getpid())
    engines = [TransformersEngine(model, NATIVE[0]) for _ in range(2)]
    assert len(weight_files_of(os.getpid()) - before) == 1
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_chunked_and_batched_parity(model, engines[1])


def test_a_window_is_found_however_long_it_is():
    types = ["sliding_attention", "full_attention"]
    keys = {"num_hidden_layers": 2, "layer_types": types, "max_position_embeddings": 65536}
    config = transformers_config({"model_type": "olmo3", "sliding_window": 30000, **keys})
    assert [layer.mixer.window for layer in config.layers] == [30000, None]


def test_a_mistral_with_layer_types_has_them():
    keys = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "num_hidden_layers": 2}
    keys |= {"sliding_window": 24, "head_dim": 128, "layer_types": ["sliding_attention", "full_attention"]}
    assert [layer.mixer.window for layer in transformers_config(keys).layers] == [24, None]


def test_gpt2_s_old_buffers_are_ignored(tmp_path):
    plain = write_model(tmp_path / "plain", "gpt2")
    weights = load_file(plain / "model.safetensors") | {
        "transformer.h.0.attn.masked_bias": torch.tensor(-1e4)
    }
    old = write_copy(plain, tmp_path / "old", weights)
    assert_chunked_and_batched_parity(plain, TransformersEngine(old, NATIVE[0]))


def test_the_context_ends_before_rope_would_change_cached_keys():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512}
    rope |= {"short_factor": [1.0] * 64, "long_factor": [4.0] * 64}
    keys = {"model_type": "olmo2", "num_hidden_layers": 1, "max_position_embeddings": 4096}
    assert transformers_config(keys | {"rope_parameters": rope}).context == 512
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    assert transformers_config(keys | {"rope_parameters": dynamic}).context == 4096


LLAMA4 = {"model_type": "llama4_text", "num_hidden_layers": 1, "moe_layers": []}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "gemma2"}, "its attention has soft-capping"),
        ({"model_type": "falcon", "alibi": True}, "its attention has ALiBi"),
        ({"model_type": "mpt"}, "its code computes attention itself"),
        ({"model_type": "minicpm3"}, "as with latent attention"),
        ({"model_type": "olmo2", "head_dim": 1024}, "its head size is 1024"),
        ({"model_type": "bert"}, "its attention is not causal"),
        ({"model_type": "olmo2", "is_causal": False}, "its attention is not causal"),
        ({"model_type": "bamba", "time_step_limit": [0.0, {"__float__": "Infinity"}]}, "recurrent or conv"),
        ({"model_type": "jamba"}, "recurrent or convolutional layers"),
        ({"model_type": "minimax"}, "layers of the type linear_attention"),
        (LLAMA4, "layers of the type chunked_attention"),
        ({"model_type": "t5"}, "not a decoder"),
        ({"model_type": "fuyu"}, "it is multimodal"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "its architecture is"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "gptq"}}, "checkpoint is quantized"),
        ({"model_type": "gpt2", "n_head": 7}, "its code failed with ValueError"),
        ({"model_type": "other"}, "does not know it"),
        ({"model_type": "other", "auto_map": {"AutoConfig": "own.Config"}}, "code is never run"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_its_config(config, reason):
    with pytest.raises(KvbatonError, match=f"model_type {config['model_type']} is not supported.*{reason}"):
        transformers_config(config)


def test_a_mask_that_differs_only_far_into_a_sequence_is_refused(monkeypatch):
    def in_chunks(**arguments):
        return create(**arguments, and_mask_function=lambda _, __, query, key: query // 1500 == key // 1500)

    create = modeling_olmo2.create_causal_mask
    monkeypatch.setattr(modeling_olmo2, "create_causal_mask", in_chunks)
    with pytest.raises(KvbatonError, match="neither full nor a sliding window"):
        transformers_config({"model_type": "olmo2", "num_hidden_layers": 2})


def test_positions_that_are_counted_from_transformers_cache_are_refused():
    """Llama 4 scales the queries of a layer without RoPE by that count, from thousands of tokens on."""
    with pytest.raises(KvbatonError, match="depends on the length of the sequence"):
        transformers_config(LLAMA4 | {"no_rope_layers": [0], "layer_types": ["full_attention"]})


def test_start_up_refuses_a_model_that_mixes_tokens_outside_attention(tmp_path, monkeypatch):
    model, forward = write_model(tmp_path, "olmo2"), modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(KvbatonError, match="logprobs differ from transformers' own"):
        TransformersEngine(model, NATIVE[0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_hidden_layers": 4}, "The weights lack model.layers.3"),
        ({"num_hidden_layers": 2}, "The weights have model.layers.2"),
        ({"intermediate_size": 96}, "down_proj.weight has another shape"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(tmp_path, keys, message):
    with pytest.raises(KvbatonError, match=message):
        TransformersEngine(change_config(write_model(tmp_path, "olmo2"), **keys), NATIVE[0])


def test_no_code_or_pickle_of_a_checkpoint_is_run(tmp_path):
    plain = write_model(tmp_path / "plain", "olmo2")
    model = shutil.copytree(plain, tmp_path / "with-code")
    (model / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(model, auto_map=classes, attn_implementation="owner/kernel")
    assert_chunked_and_batched_parity(plain, TransformersEngine(model, NATIVE[0]))
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    with pytest.raises(KvbatonError, match="Only safetensors"):
        TransformersEngine(model, NATIVE[0])


def test_groups_exchange_kv_only_with_the_same_impl_and_config(tiny, tmp_path):
    def fingerprint(impl, **keys):
        model = change_config(shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True), **keys)
        return config_fingerprint(ModelFiles.open(str(model), impl=impl))

    ours = fingerprint("transformers")
    assert fingerprint("auto") == fingerprint("native")
    assert "config" in differences(ours, fingerprint("native"))
    assert differences(ours, fingerprint("transformers", rms_norm_eps=0.1)) == ["config"]
    assert ours == fingerprint("transformers", dtype="bfloat16", transformers_version="4.0")


def test_a_row_s_refusal_stands_unless_transformers_is_asked_for(tmp_path):
    model = write_model(tmp_path, "llama", mlp_bias=True)
    with pytest.raises(KvbatonError, match=r"mlp_bias True is not supported.* --model-impl transformers"):
        ModelFiles.open(str(model))
    assert_chunked_and_batched_parity(model, TransformersEngine(model, NATIVE[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": 2}, "--tp is not supported for a model that is served through transformers"),
        ({"pp": 2}, "--pp is not supported"),
        ({"lora": ["a=b"]}, "--lora is not supported"),
        *(({"device": kind}, f"The {kind} back end is not supported") for kind in ("cuda", "xla", "npu")),
        ({"model_impl": "native"}, "model_type gpt2 is not supported, only llama"),
        ({"draft_model": "."}, "--draft-model: config.json: model_type gpt2 is not supported"),
    ],
)
def test_what_it_lacks_is_refused_by_name(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(write_model(tmp_path, "gpt2"))
    settings = WorkerSettings.without_env(model=".", **settings)
    with pytest.raises(KvbatonError, match=message):
        plan_group(ModelFiles.of(settings).config, settings, [this_host()])


def test_without_the_extra_the_error_has_the_install_command(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("not-installed"))
    with pytest.raises(KvbatonError, match=r"model_type gpt2 .*pip install 'kvbaton\[transformers\]'"):
        transformers_config({"model_type": "gpt2"})


def test_a_router_takes_a_known_model_s_shapes_without_torch_or_a_new_process(tmp_path):
    model = write_model(tmp_path, "olmo3")
    expected = config_fingerprint(ModelFiles.open(str(model)))
    program = f"""
import subprocess, sys
from kvbaton.router.main import ModelFiles
from kvbaton.common.model.fingerprint import config_fingerprint
del subprocess.run
assert config_fingerprint(ModelFiles.open({str(model)!r})) == {expected}
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
