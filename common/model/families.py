"""The model families. Each is a row of `FAMILIES`, with a function from its config.json to its layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from kvbaton.common.errors import KvbatonError, first_validation_error
from kvbaton.common.model import deepseek, gemma4, gpt_oss, hybrids, sigmoid_experts
from kvbaton.common.model.attention import AttentionNames
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.config_json import ConfigReader, Windows, require
from kvbaton.common.model.feed_forward import MIXTRAL_EXPERT, MlpNames
from kvbaton.common.model.layers import FeedForward, NormNames


@dataclass(frozen=True)
class Family:
    architecture: str
    model: Callable[[ConfigReader], ModelConfig]
    defaults: Mapping[str, object] = field(default_factory=dict)  # where transformers' differ from Llama's
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict  # gives its own keys their usual names


def _llama(c: ConfigReader) -> ModelConfig:
    return c.model(c.attention(), c.dense())


def _mistral(c: ConfigReader) -> ModelConfig:
    return c.model(c.attention(c.windows(enabled=True)), c.dense())


def _mixtral(c: ConfigReader) -> ModelConfig:
    experts = c.routed("block_sparse_moe.gate", MIXTRAL_EXPERT)
    return c.model(c.attention(c.windows(enabled=True)), experts)


def _qwen_windows(c: ConfigReader) -> Windows:
    return c.windows(c.keys.use_sliding_window, lambda layer: layer >= c.keys.max_window_layers)


def _qwen2(c: ConfigReader) -> ModelConfig:
    return c.model(c.attention(_qwen_windows(c), qkv_bias=True, output_bias=False), c.dense())


def _qwen3(c: ConfigReader) -> ModelConfig:
    return c.model(c.attention(_qwen_windows(c), qk_norm=True), c.dense())


def _qwen3_moe(c: ConfigReader) -> ModelConfig:
    experts = c.routed("mlp.gate", MlpNames.within("mlp.experts.{}"))
    return c.model(c.attention(c.windows(c.keys.use_sliding_window), qk_norm=True), experts)


def _phi3(c: ConfigReader) -> ModelConfig:
    windows, fused = c.windows(enabled=True), AttentionNames(("self_attn.qkv_proj",) * 3)
    attention = c.attention(windows, c.ropes(windows, partial=True), names=fused)
    return c.model(attention, c.dense(names=MlpNames(("mlp.gate_up_proj",) * 2)))


def _granite(c: ConfigReader, experts: Sequence[FeedForward] = ()) -> ModelConfig:
    attention = c.attention(score_multiplier=c.granite_score_multiplier)
    return c.model(attention, experts or c.dense(), **c.granite_multipliers)


def _granite_moe(c: ConfigReader) -> ModelConfig:
    return _granite(c, c.granite_experts())


def _smollm3(c: ConfigReader) -> ModelConfig:
    """Some layers have no position embedding, and those are the ones that may have a window."""
    if (has_rope := c.keys.no_rope_layers) is None:
        has_rope = [(layer + 1) % c.keys.no_rope_layer_interval for layer in c.layers]
    if len(has_rope) < len(c.layers):
        raise KvbatonError(f"config.json: no_rope_layers has {len(has_rope)} of {len(c.layers)} layers.")
    windows = c.windows(c.keys.use_sliding_window, lambda layer: not has_rope[layer])
    ropes = [rope if has_rope[layer] else None for layer, rope in enumerate(c.ropes(windows))]
    return c.model(c.attention(windows, ropes), c.dense())


def _gemma3(c: ConfigReader) -> ModelConfig:
    keys = c.keys
    windows = c.windows(keys.use_sliding_window, lambda layer: (layer + 1) % keys.sliding_window_pattern > 0)
    multiplier = (c.head_size / keys.query_pre_attn_scalar) ** 0.5
    return c.model(
        c.attention(windows, c.ropes(windows, local=True), qk_norm=True, score_multiplier=multiplier),
        c.dense("hidden_activation"),
        NormNames("input_layernorm", "post_attention_layernorm"),
        NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        norm_offset=1.0,
        embedding_multiplier=keys.hidden_size**0.5,
    )


_QWEN_HYBRID = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
_QWEN_HYBRID_MOE = _QWEN_HYBRID | {
    "num_key_value_heads": 2,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
}
_GEMMA_4 = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_GLM_LATENT = _DEEPSEEK | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, {"head_dim": 128}),
    "phi3": Family(
        "Phi3ForCausalLM",
        _phi3,
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "sliding_window": None,
        },
    ),
    "granite": Family("GraniteForCausalLM", _granite),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _smollm3,
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "sliding_window": None,
            "tie_word_embeddings": True,
        },
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma3,
        {  # published multimodal checkpoints leave most of these out
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
        },
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        gemma4.gemma4,
        _GEMMA_4
        | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
        gemma4.respell,
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        gemma4.gemma4,
        _GEMMA_4 | {"max_position_embeddings": 262144, "sliding_window": 1024},
        gemma4.respell,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        gpt_oss.gpt_oss,
        {
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1.5e5,
            "sliding_window": 128,
            "attention_bias": True,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "torch_dtype": "bfloat16",  # the published checkpoints name none
        },
        gpt_oss.respell,
    ),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek.deepseek_v3, _DEEPSEEK, deepseek.respell),
    "kimi_k2": Family("DeepseekV3ForCausalLM", deepseek.deepseek_v3, _DEEPSEEK, deepseek.respell),
    "deepseek_v32": Family(
        "DeepseekV32ForCausalLM",
        deepseek.deepseek_v32,
        _DEEPSEEK | {"max_position_embeddings": 163840, "index_n_heads": 64},
        deepseek.respell,
    ),
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM",
        deepseek.deepseek_v3,
        _GLM_LATENT
        | {
            "q_lora_rank": 768,
            "first_k_dense_replace": 1,
            "num_local_experts": 64,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1536,
            "routed_scaling_factor": 1.8,
        },
        deepseek.respell,
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        deepseek.glm_moe_dsa,
        _GLM_LATENT | {"q_lora_rank": 2048, "index_n_heads": 32},
        deepseek.respell,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _mixtral,
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
        },
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
        },
    ),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        sigmoid_experts.glm4_moe,
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408,
        },
        sigmoid_experts.respell_glm4_moe,
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        sigmoid_experts.minimax_m2,
        {
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 196608,
            "rope_theta": 5e6,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
            "torch_dtype": "bfloat16",  # the published FP8 checkpoints name none
        },
        sigmoid_experts.respell_minimax_m2,
    ),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", hybrids.qwen3_5, _QWEN_HYBRID | {"num_key_value_heads": 4}),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM",
        hybrids.qwen3_5_moe,
        _QWEN_HYBRID_MOE | {"num_experts": 256, "num_experts_per_tok": 8},
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        hybrids.qwen3_next,
        _QWEN_HYBRID_MOE | {"num_experts": 512, "num_experts_per_tok": 10},
    ),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", hybrids.granite_hybrid),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        hybrids.nemotron_h,
        {
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "moe_intermediate_size": 7688,
        },
        hybrids.respell_nemotron_h,
    ),
    "lfm2": Family(
        "Lfm2ForCausalLM",
        hybrids.lfm2,
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 128000,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
        },
        hybrids.respell_lfm2,
    ),
}
# Of these, the text model is served. Each has its architecture, and the model_type of that text model.
MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "kimi_k25": ("KimiK25ForConditionalGeneration", "kimi_k2"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}


def parse_config(raw: dict[str, Any], max_model_len: int | None = None) -> ModelConfig:
    """`max_model_len` matters only to LongRoPE."""
    raw = _text_config(raw)
    family = FAMILIES[raw["model_type"]]
    try:
        return family.model(ConfigReader(family.respell(raw), family.defaults, max_model_len))
    except ValidationError as error:
        raise KvbatonError("config.json: {}: {}.".format(*first_validation_error(error))) from None


def _text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Checks the kind of model. For a multimodal one, returns the config of its text model."""
    kind = raw.get("model_type")
    require("model_type", kind, *FAMILIES, *MULTIMODAL)
    architecture, text_kind = MULTIMODAL.get(str(kind)) or (FAMILIES[str(kind)].architecture, kind)
    if (listed := raw.get("architectures")) and not isinstance(listed, list):
        raise KvbatonError("config.json: architectures must be a list.")
    if listed and architecture not in listed:
        require("the architecture", listed[0], architecture)
    if kind == text_kind:
        return raw
    if not isinstance(raw.get("text_config"), dict):
        raise KvbatonError(f"config.json: a {kind} model needs a text_config.")
    text, agreed = (
        raw["text_config"],
        ("quantization_config", "rope_theta", "rope_scaling", "rope_parameters"),
    )
    for key in agreed:
        if raw.get(key) and text.get(key) and raw[key] != text[key]:
            raise KvbatonError(
                f"config.json: {key} differs from text_config's. Remove the one that is wrong."
            )
    shared = ("dtype", "torch_dtype", "tie_word_embeddings", *agreed)
    outer = {key: raw[key] for key in shared if raw.get(key) is not None}
    return {**text, **outer, "model_type": text_kind}
