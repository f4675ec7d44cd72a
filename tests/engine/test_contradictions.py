"""A checkpoint that contradicts itself is read as it was meant, or refused with the cause."""

import json
import shutil

import pytest
import torch
import transformers

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.families import parse_config
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.quantized import parse_quantization
from kvbaton.common.settings import ServeSettings
from kvbaton.launch.pinned_model import PinnedModel
from tests.support.backends import OfflineEngine
from tests.support.quantized import read_weights, write_compressed, write_copy, write_grouped
from tests.support.tiny import LONG_ROPE, TEMPLATE, assert_parity

CONFIG = {"model_type": "qwen3", "vocab_size": 259, "hidden_size": 64, "intermediate_size": 104}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SAVED = {"rope_type": "default", "rope_theta": 5e6}
BY_LAYER = {"full_attention": SAVED, "sliding_attention": SAVED | {"rope_theta": 77}}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
SIZES, LAYER = {"intermediate_size": 128, "num_hidden_layers": 2}, "model.layers.1"


@pytest.mark.parametrize("scaling", [YARN, {"type": "yarn", "factor": 4.0}])
def test_a_scaling_beside_rope_parameters_keeps_theta(scaling):
    rope = parse_config(CONFIG | {"rope_parameters": SAVED, "rope_scaling": scaling}).layers[0].mixer.rope
    assert (rope.type, rope.theta, rope.factor) == ("yarn", 5e6, 4)


@pytest.mark.parametrize(("family", "sliding_type"), [("gemma3_text", "default"), ("qwen3", "yarn")])
def test_each_layer_type_keeps_its_theta(family, sliding_type):
    sliding, full = parse_config(
        CONFIG | MIXED | {"model_type": family, "rope_parameters": BY_LAYER, "rope_scaling": YARN}
    ).layers
    ropes = full.mixer.rope, sliding.mixer.rope
    assert [(r.type, r.theta) for r in ropes] == [("yarn", 5e6), (sliding_type, 77)]


def test_mistral_s_layer_types_count():
    layers = parse_config(CONFIG | MIXED | {"model_type": "mistral"}).layers
    assert [layer.mixer.window for layer in layers] == [4096, None]


@pytest.mark.parametrize(
    ("scaling", "factor"),
    [
        (YARN | {"attn_factor": 0.8782488562869419}, 1),  # DeepSeek-R1-0528-Qwen3-8B
        (YARN | {"attn_factor": 0.8782488562869419, "attention_factor": 1}, 1),
        (YARN | {"finetuned": True, "extrapolation_factor": 1, "mscale": 1}, 1.138629),
        (LONG_ROPE | {"short_mscale": 1.1, "long_mscale": 1.2, "original_max_position_embeddings": 9}, 1.2),
    ],
)
def test_the_attention_factor(scaling, factor):
    rope = parse_config(CONFIG | {"model_type": "phi3", "rope_scaling": scaling}).layers[0].mixer.rope
    assert rope.attention_factor == pytest.approx(factor)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"rope_theta": 1e4, "rope_parameters": SAVED}, "rope_theta is 10000.0, but rope_parameters.rope_th"),
        ({"partial_rotary_factor": 1, "rope_scaling": {"partial_rotary_factor": 0.5}}, "is 1, but"),
        ({"rope_parameters": YARN, "rope_scaling": {"type": "linear"}}, "'yarn', but rope_scaling.type"),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 9}, "is 9, but"),
        ({"rope_scaling": {"factor": 4}}, "factor: 4 is not supported with the RoPE type default"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0}}, "extrapolation_factor"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "only one of mscale"),
        ({"rope_scaling": YARN | {"attn_factor": 0.5, "attention_factor": 1}}, "by attn_factor"),
        (MIXED | {"rope_parameters": {"full_attention": SAVED}}, "not sliding_attention"),
        (MIXED | {"use_sliding_window": False}, "layer_types has sliding_attention"),
        ({"quantization_config": GPTQ | {"online_hadamard": True}}, "online_hadamard"),
        ({"quantization_config": GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}}, "but format"),
        ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, "expert_dtype"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused_by_name(config, named):
    with pytest.raises(KvbatonError, match=named):
        parse_config(CONFIG | config)


def test_the_keys_that_quantizers_write_are_accepted():
    auto_gptq = {"damp_percent": 0.01, "model_file_base_name": "model", "sym": True, "true_sequential": True}
    auto_round = {"act_bits": 16, "amp": True, "autoround_version": "0.5.1", "data_type": "int", "iters": 9}
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    own = transformers.GPTQConfig(4), transformers.AwqConfig(), transformers.FineGrainedFP8Config()
    configs = [GPTQ | auto_gptq, GPTQ | auto_round, fp8, *(json.loads(each.to_json_string()) for each in own)]
    assert [parse_quantization(c).layout for c in configs] == ["gptq", "gptq", "fp8", "gptq", "awq", "fp8"]


def changed(source, folder, tensors=(), **config):
    weights = read_weights(source) | dict(tensors)
    write_copy(source, folder, {name: each for name, each in weights.items() if each is not None})
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@pytest.mark.parametrize(
    ("tensors", "config", "named"),
    [
        ({}, {"attention_bias": False}, "bias, which config.json does not call for. Correct attention_bias"),
        ({}, {"num_hidden_layers": 1}, "have 2 layers"),
        ({}, {"num_hidden_layers": 3}, "have 2 layers"),
        ({"lm_head.weight": None}, {}, "tie_word_embeddings"),
        ({"lm_head.bias": torch.ones(259)}, {}, "lm_head.bias"),
        ({f"{LAYER}.self_attn.q_norm.weight": torch.ones(8)}, {}, "q_norm.*model_type"),
        ({f"{LAYER}.mlp.up_proj.weight_scale": torch.ones(1)}, {}, "weight_scale.*quantization_config"),
    ],
)
def test_tensors_that_disprove_the_config_are_refused(tiny, tmp_path, tensors, config, named):
    with pytest.raises(KvbatonError, match=named):
        OfflineEngine(changed(tiny("llama2", **SIZES), tmp_path / "m", tensors, **config), "torch")


def test_harmless_tensors_and_a_stored_order_are_read_as_meant(tiny, tmp_path):
    quantized, plain = write_grouped(tiny("llama2", **SIZES), tmp_path, GPTQ | {"desc_act": True})
    extra = {f"{LAYER}.self_attn.{name}": torch.ones(4) for name in ("rotary_emb.inv_freq", "k_scale")}
    extra[f"{LAYER}.mlp.up_proj.bias"] = torch.zeros(128)
    config = GPTQ | {"desc_act": False, "sym": True, "modules_to_not_convert": ["up_proj"]}
    engine = OfflineEngine(changed(quantized, tmp_path / "m", extra, quantization_config=config), "torch")
    assert_parity(plain, [1, 2, 3], *engine.generate(([1, 2, 3], {"max_tokens": 4, "temperature": 0})))


@pytest.mark.parametrize(
    ("tensors", "named"),
    [({"g_idx": None}, "no g_idx"), ({"qzeros": torch.full((2, 16), 0x88888888).int()}, "to gptq_v2")],
)
def test_gptq_s_order_and_format_must_be_the_stored_ones(tiny, tmp_path, tensors, named):
    quantized, _ = write_grouped(tiny("llama2", **SIZES), tmp_path, GPTQ | {"desc_act": True})
    tensors = {f"{LAYER}.mlp.up_proj.{name}": each for name, each in tensors.items()}
    with pytest.raises(KvbatonError, match=named):
        OfflineEngine(changed(quantized, tmp_path / "m", tensors), "torch")


@pytest.mark.parametrize(("key", "value"), [("symmetric", True), ("num_bits", 4)])
def test_symmetry_and_bits_must_be_the_stored_ones(tiny, tmp_path, key, value):
    quantized, _ = write_compressed(tiny("llama2", **SIZES), tmp_path, "W8A8", symmetric=False)
    config = json.loads((quantized / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"][key] = value
    with pytest.raises(KvbatonError, match=f"Correct {key}"):
        OfflineEngine(changed(quantized, tmp_path / "m", quantization_config=config), "torch")


@pytest.fixture
def trained(tiny, adapter, tmp_path):
    """Saves a changed tokenizer beside an adapter, as a trainer does, and opens the adapter."""
    folder = shutil.copytree(adapter(tiny()), tmp_path / "adapter")

    def trained(change, **flags):
        change(tokenizer := transformers.AutoTokenizer.from_pretrained(tiny()))
        tokenizer.save_pretrained(folder)
        settings = ServeSettings.without_env(model=str(tiny()), lora=[f"mine={folder}"], **flags)
        return [
            each.partition("=")[0] for each in PinnedModel(ModelFiles.of(settings), settings, tmp_path).lora
        ]

    return trained


def test_an_adapter_may_have_a_copy_of_the_tokenizer_with_a_token_for_padding(trained):
    assert trained(lambda tokenizer: tokenizer.add_special_tokens({"pad_token": "<pad>"})) == ["mine"]


def test_an_adapter_s_own_template_must_be_the_served_one(trained, tmp_path):
    def change(tokenizer):
        tokenizer.chat_template = f"SQL {TEMPLATE}"

    path = tmp_path / "adapter/chat_template.jinja"
    with pytest.raises(KvbatonError, match=f"--lora mine: Its chat template.* --chat-template {path}"):
        trained(change)
    assert trained(change, chat_template=str(path)) == ["mine"]


def test_an_adapter_s_own_tokens_are_refused(trained):
    with pytest.raises(KvbatonError, match="'<sql>' as token 259"):
        trained(lambda tokenizer: tokenizer.add_tokens(["<sql>"]))
    with pytest.raises(KvbatonError, match="ends an answer with '<s>'"):
        trained(lambda tokenizer: tokenizer.add_special_tokens({"eos_token": "<s>"}))


def with_yarn(**keys):
    return (
        parse_config(CONFIG | {"max_position_embeddings": 131072, "rope_scaling": YARN | keys})
        .layers[0]
        .mixer.rope
    )


def test_a_rope_key_is_refused_only_if_it_could_change_something():
    assert with_yarn(interleaved=False, max_position_embeddings=131072) == with_yarn()
    for key, value in {
        "interleaved": True,
        "max_position_embeddings": 9,
        "apply_yarn_scaling": False,
    }.items():
        with pytest.raises(KvbatonError, match=f"{key}: {value} is not supported"):
            with_yarn(**{key: value})


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (GPTQ, {"hyb_act": True, "v2": True, "v2_alpha": 0.25, "enable_full_range": True}),
        (GPTQ, {"packing_format": "auto_round:auto_gptq"}),
        ({"quant_method": "awq"}, {"packing_format": "auto_round:auto_awq"}),
        ({"quant_method": "fp8"}, {"is_checkpoint_fp8_serialized": True}),
    ],
)
def test_keys_that_leave_the_layout_as_it_is_are_accepted(config, keys):
    assert parse_quantization(config | keys) == parse_quantization(config)


@pytest.mark.parametrize(
    "keys",
    [
        {"packing_format": "auto_round:auto_awq"},
        {"packing_format": "auto_round"},
        {"packing_format": "auto_round:auto_gptq", "checkpoint_format": "gptq_v2"},
    ],
)
def test_another_packing_format_is_refused(keys):
    with pytest.raises(KvbatonError, match="packing_format"):
        parse_quantization(GPTQ | keys)
