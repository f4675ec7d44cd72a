"""Tiny random checkpoints, written by transformers, and transformers as the oracle for them."""

import copy
import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, END_OF_TURN, VOCABULARY = 256, 257, 258, 259
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 512}
# The original context is shorter than the tests' sequences, so that transformers uses the long factors too.
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "factor": 2.0}
LONG_ROPE |= {"short_factor": [1.0] * 3, "long_factor": [1.5, 4.0, 9.0]}
# Three key heads do not split evenly over two ranks.
DELTA_NET = {"head_dim": 16, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "full_attention_interval": 2}
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
GRANITE4 = {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": 32, "shared_intermediate_size": 72}
GRANITE4 |= {"embedding_multiplier": 6, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
# A model with fewer layers than a kind's layer_types takes the first ones.
GRANITE4 |= {"layer_types": ["mamba", "attention", "mamba", "mamba", "attention"]}
SHARED_EXPERT = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 56}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 9, "n_groups": 3, "mamba_head_dim": 16, "ssm_state_size": 24}
NEMOTRON |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
NEMOTRON |= {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 56, "moe_latent_size": 48}
NEMOTRON |= {"routed_scaling_factor": 2.5, "time_step_limit": (0.1, 1.5), "chunk_size": 32, "use_bias": True}
NEMOTRON |= {"layer_types": ["mamba", "attention", "moe", "mamba", "mlp"], "pad_token_id": None}
GLM = {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 1}
GLM |= {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GLM |= {"moe_intermediate_size": 40, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "pad_token_id": None}
GEMMA4 |= {
    "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]
}
GEMMA4 |= {"final_logit_softcapping": 3.0}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LATENT = {
    "kv_lora_rank": 40,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
LATENT |= {"num_key_value_heads": 8, "n_routed_experts": 6, "n_group": 3, "topk_group": 2}
LATENT |= {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
LATENT_YARN = YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}
# transformers may choose the other of two tokens whose scores are equal within rounding. So few rows have to
# choose, and there are enough heads that no score is 0.
INDEXER = {"index_n_heads": 24, "index_head_dim": 16, "index_topk": 140, "first_k_dense_replace": 1}
KINDS = {
    "llama2": (
        "llama",
        {
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
            "attention_bias": True,
        },
    ),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 3}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "head_dim": 16,
            "num_experts": 11,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
            "mlp_only_layers": [0],
        },
    ),
    "granitemoe": (
        "granitemoe",
        {"num_local_experts": 5, "attention_multiplier": 0.3, "residual_multiplier": 0.7},
    ),
    "yarn": ("qwen2", {"rope_parameters": YARN, "head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 50, "pad_token_id": None}),
    "phi4": (
        "phi3",
        {
            "rope_parameters": LONG_ROPE,
            "original_max_position_embeddings": 4,
            "pad_token_id": None,
        },
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 6,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 2,
        },
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 30, "pad_token_id": None},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "sliding_window": 20,
            "sliding_window_pattern": 2,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "pad_token_id": None,
        },
    ),
    "glm4_moe": ("glm4_moe", GLM),
    "minimax_m2": (
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 7, "num_experts_per_tok": 3},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 2}
        | {"intermediate_size": 96, "rope_parameters": YARN | {"truncate": False}},
    ),
}
# Their layers differ in what they store, or store something other than K and V.
OTHER_CACHES = {
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_bias": True}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | K_IS_V
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
        | {"hidden_size_per_layer_input": 0, "global_head_dim": 48},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | K_IS_V | {"num_kv_shared_layers": 1}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": LATENT_YARN},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"attention_bias": True, "qk_nope_head_dim": 8}),
    "deepseek_v32": ("deepseek_v32", LATENT | INDEXER | {"rope_parameters": LATENT_YARN}),
    "glm_moe_dsa": ("glm_moe_dsa", LATENT | INDEXER | {"index_topk_freq": 2, "q_lora_rank": 24}),
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA_NET | {"rope_parameters": M_ROPE, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | SHARED_EXPERT),
    "qwen3_next": (
        "qwen3_next",
        DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [2], "norm_topk_prob": False, "attention_bias": True},
    ),
    "granite4": (
        "granitemoehybrid",
        GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"},
    ),
    "granite4_moe": (
        "granitemoehybrid",
        GRANITE4 | {"num_local_experts": 5, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "lfm2": (
        "lfm2",
        {"full_attn_idxs": [1, 4], "conv_bias": True, "block_multiple_of": 24, "pad_token_id": None},
    ),
}
KINDS |= OTHER_CACHES | HYBRIDS


def byte_tokenizer():
    """A byte's id is its value."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {
        chr(256 + i): byte for i, byte in enumerate(others)
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<eot>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


@torch.no_grad()
def randomize(model):
    """Every tensor that is saved."""
    adds_one = model.config.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next"))  # to a norm's weights
    biases = [
        (name, each)
        for name, each in model.named_buffers()
        if name.endswith(("correction_bias", "layer_scalar"))
    ]
    for name, weights in [*model.named_parameters(), *biases]:
        is_scale = "norm" in name and (not adds_one or "linear_attn" in name)
        is_scale |= name.endswith(("scale", "layer_scalar"))
        weights.normal_(
            1 if is_scale else 0, 0.5 if name.endswith(("conv1d.weight", "conv.weight")) else 0.15
        )
        if name.endswith(("sinks", "gate_up_proj_bias")):  # so that sinks weigh, and the activation clamps
            weights *= 20
        if name.endswith("A_log"):  # Every second head remembers hundreds of tokens.
            weights[::2] -= 6


def write_model(folder, kind, seed=0, **overrides):
    family, extra = KINDS[kind]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 5}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    keys = sizes | copy.deepcopy(extra) | overrides
    if "layer_types" in keys:
        keys["layer_types"] = list(keys["layer_types"][: keys["num_hidden_layers"]])
    if family == "nemotron_h":
        keys["layers_block_type"] = keys.pop("layer_types")
    config = transformers.AutoConfig.for_model(family, bos_token_id=BOS, eos_token_id=EOS, **keys)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.generation_config.eos_token_id = [EOS, END_OF_TURN]
    model.save_pretrained(folder, max_shard_size="200KB" if family.startswith("qwen") else "1GB")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def write_adapter(folder, model, seed=0, **options):
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    adapted = peft.get_peft_model(copy.deepcopy(oracle(model)), config)
    with torch.no_grad():
        for name, weights in adapted.named_parameters():
            if "lora_" in name:
                weights.normal_(0, 0.1)
    adapted.save_pretrained(folder)
    return folder


@functools.cache
def oracle(model, dtype=torch.float32):
    """`model` is a folder, a hub name or a model, or a pair of that and an adapter's folder."""
    if isinstance(model, torch.nn.Module):
        return model
    if isinstance(model, tuple):
        import peft

        return peft.PeftModel.from_pretrained(copy.deepcopy(oracle(model[0], dtype)), model[1])
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def oracle_logprobs(model, prompt, tokens, dtype=torch.float32):
    """[len(tokens), vocabulary]: the distribution from which each of `tokens` was drawn."""
    logits = oracle(model, dtype)(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1)


def chosen(logprobs, tokens):
    return logprobs[range(len(tokens)), tokens]


def assert_parity(model, prompt, choice, greedy=True):
    expected = oracle_logprobs(model, prompt, choice.token_ids)
    if greedy:
        assert choice.token_ids == expected.argmax(-1).tolist()
    torch.testing.assert_close(
        torch.tensor(choice.logprobs), chosen(expected, choice.token_ids), atol=1e-4, rtol=0
    )


def assert_scores(model, ids, tokens, top):
    """`tokens` report on all of `ids`, with so many alternatives each."""
    expected = oracle_logprobs(model, ids[:1], ids[1:])
    assert ([token.id for token in tokens], tokens[0].logprob) == (ids, None)
    own = torch.tensor([[token.logprob, *(other.logprob for other in token.top)] for token in tokens[1:]])
    wanted = torch.cat([chosen(expected, ids[1:])[:, None], expected.topk(top).values], 1)
    torch.testing.assert_close(own, wanted, atol=1e-4, rtol=0)


def assert_half_precision_parity(model, prompt, choice, dtype):
    exact = chosen(oracle_logprobs(model, prompt, choice.token_ids), choice.token_ids)
    theirs = chosen(oracle_logprobs(model, prompt, choice.token_ids, dtype), choice.token_ids)
    assert (torch.tensor(choice.logprobs) - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()
