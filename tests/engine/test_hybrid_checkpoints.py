"""The forms in which the hybrid families, GLM and MiniMax are published."""

import json

import pytest
import torch
import transformers

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.families import parse_config
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.planning.sizing import rank_needs
from tests.engine.test_contradictions import changed
from tests.support.backends import NATIVE, OfflineEngine
from tests.support.quantized import (
    assert_integer_parity,
    convert,
    read_weights,
    write_compressed,
    write_copy,
    write_fp8,
    write_grouped,
)
from tests.support.tiny import assert_parity, oracle, randomize, write_adapter

PROMPT, GREEDY = list(range(0, 250, 5)), {"max_tokens": 12, "temperature": 0}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "modules_to_not_convert": []}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


def generate(folder, kernels=NATIVE[0], **options):
    return OfflineEngine(folder, kernels, **options).generate((PROMPT, GREEDY))[0]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_text_model_of_a_multimodal_qwen_with_stacked_experts_and_an_adapter(tiny, tmp_path):
    text = tiny("qwen3_5_moe", num_hidden_layers=2)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5MoeConfig(text_config=config_of(text), vision_config=vision)
    randomize(model := transformers.Qwen3_5MoeForConditionalGeneration(config).eval())
    model.save_pretrained(saved := tmp_path / "saved", save_original_format=False)
    weights = read_weights(saved) | {"mtp.layers.0.input_layernorm.weight": torch.ones(64)}
    assert "model.language_model.layers.1.mlp.experts.gate_up_proj" in weights
    (saved / "tokenizer.json").write_bytes((text / "tokenizer.json").read_bytes())
    folder = write_copy(saved, tmp_path / "model", weights)
    assert_parity(folder, PROMPT, generate(folder))

    lora = write_adapter(tmp_path / "lora", model, target_modules=["q_proj", "in_proj_qkv", "qkv"])
    (adapted,) = OfflineEngine(folder, NATIVE[0], lora=[lora]).generate((PROMPT, GREEDY | {"adapter": 1}))
    assert_parity((model, lora), PROMPT, adapted)


def test_nemotron_with_stacked_experts_and_no_latent_space(tiny, tmp_path):
    source = tiny("nemotron_h", moe_latent_size=None, n_group=1, topk_group=1, norm_topk_prob=False)
    assert "backbone.layers.2.mixer.experts.0.up_proj.weight" in read_weights(source)
    assert_parity(source, PROMPT, generate(write_copy(source, tmp_path / "m", oracle(source).state_dict())))


def test_glm_s_layer_for_multi_token_prediction_is_ignored(tiny, tmp_path):
    source = tiny("glm4_moe", num_hidden_layers=2, use_qk_norm=False, n_group=1, topk_group=1)
    modules = ["eh_proj", "enorm", "input_layernorm", "shared_head.head", "mlp.experts.0.up_proj"]
    extra = {f"model.layers.2.{module}.weight": torch.ones(64) for module in modules}
    assert_parity(source, PROMPT, generate(changed(source, tmp_path / "m", extra)))
    for layers in (1, 3):
        with pytest.raises(KvbatonError, match="The weights have 2 layers"):
            generate(changed(source, tmp_path / str(layers), extra, num_hidden_layers=layers))


def test_minimax_in_fp8_is_widened_to_bfloat16_although_its_config_names_no_dtype(tiny, tmp_path):
    quantized, plain = write_fp8(tiny("minimax_m2"), tmp_path, (8, 8))
    assert_parity(plain, PROMPT, generate(quantized))
    assert parse_config(config_of(quantized) | {"dtype": None}).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("kind", "removed", "added"),
    [
        ("glm4_moe", ["rope_parameters"], {"rope_theta": 1e4, "rope_scaling": None}),
        (
            "minimax_m2",
            ["rope_parameters"],
            {"attn_type_list": [1] * 5, "qk_norm_type": "per_layer", "use_mtp": True, "sliding_window": None},
        ),
        (
            "nemotron_h",
            ["layers_block_type", "head_dim"],
            {"hybrid_override_pattern": "M*EM-", "num_hidden_layers": 5, "attention_head_dim": 16},
        ),
        ("granite4", [], {"layer_types": ["mamba", "attention", "mamba", "mamba", "attention"]}),
        ("granite4", ["mamba_d_head"], {"time_step_limit": [0, float("inf")]}),
        ("qwen3_next", ["layer_types", "rope_parameters"], {"full_attention_interval": 2, "rope_theta": 1e4}),
        (
            "lfm2",
            ["layer_types", "intermediate_size", "rope_parameters"],
            {"block_ff_dim": 104, "tie_embedding": True},
        ),
    ],
)
def test_older_keys_mean_the_same(tiny, kind, removed, added):
    new = config_of(tiny(kind))
    assert new.keys() >= set(removed)
    assert parse_config({key: new[key] for key in new if key not in removed} | added) == parse_config(new)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("granite4", {"layer_types": ["mamba"] * 5}, "no attention layer"),
        ("granite4", {"layer_types": ["attention"]}, "1 of 5 layers"),
        ("granite4", {"mamba_d_head": 3}, "mamba_d_head"),
        ("granite4", {"mamba_n_groups": 3}, "mamba_n_groups"),
        ("granite4", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite4", {"num_local_experts": 4}, "num_experts_per_tok is 0"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 5}, "sliding_attention is not supported"),
        ("qwen3_5", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_5", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("nemotron_h", {"sliding_window": 64}, "sliding_window"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"n_group": 5}, "n_group"),
        ("nemotron_h", {"num_hidden_layers": 4}, "5 of 4 layers"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M*X"}, "override_pattern"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe", {"topk_group": 5}, "topk_group"),
        ("minimax_m2", {"rotary_dim": 4}, "rotary_dim is 4"),
        ("minimax_m2", {"rotary_dim": "half"}, "rotary_dim"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"attn_type_list": [0, 1, 1, 1, 1]}, "attn_type_list"),
        ("minimax_m2", {"sliding_window": 64}, "sliding_window"),
        ("qwen3", {"hidden_act": "relu2"}, "relu2"),
        ("qwen3", {"layer_types": ["linear_attention"] * 5}, "linear_attention"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, kind, change, named):
    with pytest.raises(KvbatonError, match=named):
        parse_config(config_of(tiny(kind)) | change)


@pytest.mark.parametrize(
    ("kind", "config", "named"),
    [
        ("lfm2", {"conv_bias": False}, "bias, which config.json does not call for. Correct .*conv_bias"),
        ("lfm2", {"layer_types": ["full_attention"] * 5}, "lack .*q_proj.* Correct .*layer_types"),
    ],
)
def test_tensors_that_disprove_the_config_are_refused(tiny, tmp_path, kind, config, named):
    with pytest.raises(KvbatonError, match=named):
        OfflineEngine(changed(tiny(kind), tmp_path / "m", **config), "torch")


@pytest.mark.parametrize(
    ("kind", "config", "floats"),
    [
        ("qwen3_5", AWQ, ["in_proj_a", "in_proj_b"]),
        ("qwen3_5_moe", GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, ["attn"]),
        ("qwen3_next", AWQ, ["in_proj_ba", "shared_expert"]),
        ("nemotron_h", GPTQ | {"desc_act": True, "group_size": 16}, ["in_proj"]),
    ],
)
def test_integers_with_some_matrices_left_as_floats(tiny, tmp_path, kind, config, floats):
    modules = [name.removesuffix(".weight") for name in read_weights(tiny(kind))]
    skip = [module for module in modules if any(each in module for each in floats)]
    quantized, plain = write_grouped(tiny(kind), tmp_path, config, skip)
    assert_parity(plain, PROMPT, generate(quantized, "torch"))
    # Over only a few tokens, either mean error may be half or twice its usual size.
    (longer,) = OfflineEngine(quantized, NATIVE[0]).generate((PROMPT, GREEDY | {"max_tokens": 100}))
    assert_integer_parity(plain, PROMPT, longer)


@pytest.mark.parametrize(
    "listed",
    [
        {"dynamic": {"lm_head": {}, "-:.*linear_attn.*": {}, "-:(": {}}},
        {"modules_to_not_convert": ["linear_attn", "mlp.gate"]},
        {"ignore": [f"model.language_model.layers.{i}.linear_attn*" for i in (0, 2, 4)]},
        {"ignore": [r"re:model\.language_model\.layers\.\d\.linear_attn"]},
    ],
)
def test_the_plan_counts_what_is_left_as_floats(tiny, listed):
    some, all = (
        parse_config(config_of(tiny("qwen3_5")) | {"quantization_config": c}) for c in (GPTQ | listed, GPTQ)
    )
    more, fewer = (rank_needs(each, EngineSettings(model="m"))[0].weights[0] for each in (some, all))
    floats = sum(
        w.numel() for n, w in read_weights(tiny("qwen3_5")).items() if "linear_attn" in n and w.ndim == 2
    )
    assert more - fewer == floats * (4 - 0.75)  # in place of 4 bits, and 8 bytes for each 32


def test_fp8_blocks(tiny, tmp_path):
    quantized, plain = write_fp8(tiny("qwen3_5_moe"), tmp_path, (8, 8), skip=["in_proj_a", "in_proj_b"])
    assert_parity(plain, PROMPT, generate(quantized))


def test_compressed_tensors(tiny, tmp_path):
    quantized, plain = write_compressed(tiny("granite4"), tmp_path, "FP8_DYNAMIC")
    assert_parity(plain, PROMPT, generate(quantized))


def to_fp8(weights, *axes):
    scale = weights.abs().amax(axes, keepdim=True) / 448
    values = (weights / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def test_granite_s_stacked_experts_in_fp8(tiny, tmp_path):
    scheme = {"weights": {"type": "float", "strategy": "channel"}}
    config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"a": scheme},
    }
    quantized, plain = convert(tiny("granite4_moe"), tmp_path, config, lambda w: to_fp8(w, -1), ndim=3)
    assert "model.layers.0.block_sparse_moe.input_linear.weight_scale" in read_weights(quantized)
    assert_parity(plain, PROMPT, generate(quantized))


def test_model_opt_s_own_file_names_its_format(tiny, tmp_path):
    def quantize(weights):
        stored, plain = to_fp8(weights, 0, 1)
        return stored | {
            "weight_scale": stored["weight_scale"].squeeze(),
            "input_scale": torch.ones(()),
        }, plain

    quantized, plain = convert(tiny("nemotron_h"), tmp_path, None, quantize)
    (path := quantized / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_parity(plain, PROMPT, generate(quantized))
    path.write_text('{"quantization": {"quant_algo": "NVFP4_AWQ", "group_size": 16}}')
    with pytest.raises(KvbatonError, match="quant_algo 'NVFP4_AWQ' is not supported"):
        ModelFiles.open(str(quantized))
