"""The forms in which Gemma 4, gpt-oss and the families with latent attention are published."""

import json

import pytest
import torch

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.cache import MAX_PADDING
from kvbaton.common.model.families import parse_config
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.planning.group_plan import plan_group
from kvbaton.engine.sharding import Layout, Shard, shards
from tests.engine.test_hybrid_checkpoints import GREEDY, PROMPT, config_of, generate
from tests.support.backends import DEVICES, NATIVE, OfflineEngine
from tests.support.gpt_oss import write_mxfp4_experts
from tests.support.quantized import (
    convert,
    random_nvfp4,
    read_weights,
    write_copy,
    write_fp8,
)
from tests.support.tiny import assert_parity, write_adapter

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def as_multimodal(source, folder, prefix, others, model_type, **text_keys):
    """The text model's tensors get the prefix in place of `model.`."""
    weights = {name.replace("model.", prefix, 1): each for name, each in read_weights(source).items()}
    copy = write_copy(source, folder, weights | {n: torch.ones(1) for n in others})
    text = config_of(source) | text_keys
    (copy / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    return copy


def test_gemma_4_with_towers_unused_keys_and_a_global_head_size(tiny, tmp_path):
    others = ["model.audio_tower.a", "model.vision_tower.a", "model.embed_audio.a", "model.embed_vision.a"]
    others += [f"model.language_model.layers.4.self_attn.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")]
    keys = {"per_layer_config": None, "global_head_dim": 32, "use_bidirectional_attention": "vision"}
    folder = as_multimodal(tiny("gemma4"), tmp_path / "m", "model.language_model.", others, "gemma4", **keys)
    assert_parity(tiny("gemma4"), PROMPT, generate(folder))


def test_kimi_s_text_model_with_a_layer_for_multi_token_prediction(tiny, tmp_path):
    others = ["mm_projector.a", "language_model.model.layers.5.eh_proj.weight"]
    folder = as_multimodal(tiny("deepseek_v3"), tmp_path / "m", "language_model.model.", others, "kimi_k25")
    assert_parity(tiny("deepseek_v3"), PROMPT, generate(folder))


@pytest.mark.parametrize("kernels", [NATIVE[0], *DEVICES])
def test_gpt_oss_in_mxfp4(tiny, tmp_path, kernels):
    (quantized, plain), prompt = (
        write_mxfp4_experts(tiny("gpt_oss", num_hidden_layers=2), tmp_path),
        PROMPT[:9],
    )
    assert_parity(
        plain, prompt, *OfflineEngine(quantized, kernels).generate((prompt, GREEDY | {"max_tokens": 3}))
    )


def test_deepseek_in_block_fp8(tiny, tmp_path):
    quantized, plain = write_fp8(tiny("deepseek_v32", index_topk=40), tmp_path, (8, 8), skip=["weights_proj"])
    assert_parity(plain, PROMPT, generate(quantized))


def test_gemma_4_with_its_experts_one_by_one_in_nvfp4(tiny, tmp_path):
    source, apart = tiny("gemma4_moe", num_hidden_layers=2, moe_intermediate_size=48), {}
    names = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for name, weights in read_weights(source).items():
        module, _, last = name.rpartition(".")
        if weights.ndim < 3:
            apart[name] = weights
        for number, expert in enumerate(weights if weights.ndim == 3 else ()):
            for part, matrix in zip(names[last], expert.chunk(len(names[last])), strict=True):
                apart[f"{module}.{number}.{part}.weight"] = matrix.clone()
    apart = write_copy(source, tmp_path / "apart", apart)
    assert_parity(source, PROMPT, generate(apart))
    quantized, plain = convert(apart, tmp_path, NVFP4, random_nvfp4, skip=["router.proj", "mlp.down_proj"])
    ours, expected = generate(quantized), generate(plain, "torch")
    assert ours.token_ids == expected.token_ids
    assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("gemma4", r".*layers.*(_proj|_gate|_projection)"),
        ("gemma4_moe", r".*(self_attn|mlp).*_proj"),
        ("gpt_oss", r".*self_attn.*_proj"),
        ("glm_moe_dsa", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b", "wk"]),
    ],
)
def test_adapters(tiny, tmp_path, kind, targets):
    model = tiny(kind, **({"index_topk": 40} if "dsa" in kind else {}))
    lora = write_adapter(tmp_path, model, target_modules=targets)
    (adapted,) = OfflineEngine(model, NATIVE[0], lora=[lora]).generate((PROMPT, GREEDY | {"adapter": 1}))
    assert_parity((model, lora), PROMPT, adapted)


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 4}, "by num_kv_shared_layers, layer 1"),
        ("gemma4", {"num_kv_shared_layers": 9}, "by num_kv_shared_layers, layer 0"),
        ("gemma4", {"layer_types": ["sliding_attention"] * 5}, "last of layer_types"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        ("gemma4", {"per_layer_config": None, "global_head_dim": 1024}, "head size of 1024"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input 100"),
        ("gpt_oss", {"swiglu_limit": 9}, "swiglu_limit 9"),
        ("deepseek_v3", {"kv_lora_rank": 2048}, "kv_lora_rank 2048"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 5}, "first layer has no indexer"),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSF"}, "has 3 of 5 layers"),
        ("glm_moe_dsa", {"mlp_layer_types": ["dense"]}, "mlp_layer_types has 1 of 5"),
    ],
)
def test_what_cannot_be_served_is_refused(tiny, kind, keys, message):
    with pytest.raises(KvbatonError, match=message):
        parse_config(config_of(tiny(kind)) | keys)


def test_layers_that_share_something_stay_in_one_stage(tiny):
    def stages(kind, pp):
        return [list(each.layers) for each in shards(parse_config(config_of(tiny(kind))), Layout(pp=pp))]

    assert stages("glm_moe_dsa", 3) == [[0], [1, 2], [3, 4]]
    assert stages("gemma4_unified", 2) == [[0], [1, 2, 3, 4]]
    with pytest.raises(KvbatonError, match="PP=2 is more than the 1 that this model allows"):
        stages("gemma4", 2)


@pytest.mark.parametrize(
    ("layers", "heads", "global_heads"), [(30, 8, 2), (48, 8, 1), (60, 16, 4)], ids=["26B", "12B", "31B"]
)
def test_gemma_s_pages_have_little_padding(layers, heads, global_heads):
    keys = {
        "num_hidden_layers": layers,
        "num_key_value_heads": heads,
        "num_global_key_value_heads": global_heads,
    }
    keys |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 32, "attention_k_eq_v": True}
    config = parse_config(keys | {"model_type": "gemma4_unified_text"})
    needed = 2 * 2 * (layers * 5 // 6 * heads * 256 + layers // 6 * global_heads * 512)
    assert config.cache.bytes_needed(1, "bfloat16") == needed
    assert (
        needed
        <= Shard(config).cache.token_bytes("bfloat16") * config.cache.pages_per_block
        <= MAX_PADDING * needed
    )


@pytest.mark.parametrize(
    ("kind", "feature"), [("gemma4", "KV of several shapes"), ("deepseek_v3", "latent attention")]
)
def test_a_device_that_lacks_a_kind_of_layer_refuses_before_it_loads(tiny, kind, feature):
    settings = WorkerSettings.without_env(model="m", device="xla")
    with pytest.raises(KvbatonError, match=f"This model has {feature}, which the xla back end lacks"):
        plan_group(parse_config(config_of(tiny(kind))), settings, [this_host()])


@pytest.mark.parametrize(
    ("kind", "keys", "layouts"),
    [
        (
            "gemma4_unified",
            {"num_hidden_layers": 48, "num_key_value_heads": 8, "num_kv_shared_layers": 0},
            [Layout(tp=2), Layout(tp=8), Layout(pp=4), Layout(4, 2)],
        ),
        ("glm_moe_dsa", {"num_hidden_layers": 78, "index_topk_freq": 4}, [Layout(pp=4), Layout(pp=10)]),
    ],
)
def test_pages_suit_the_group_s_layout(tiny, kind, keys, layouts):
    derived = dict.fromkeys(["layer_types", "mlp_layer_types", "indexer_types", "per_layer_config"])
    config = parse_config(config_of(tiny(kind)) | derived | keys | {"global_head_dim": 32})
    for layout in layouts:
        held = [each.cache for each in shards(config, layout)]
        needed = max(sum(part.token_bytes("fp8") for part in each.slices) for each in held)
        assert max(each.token_bytes("fp8") * each.spec.pages_per_block for each in held) < 1.35 * needed
