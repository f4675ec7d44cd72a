"""The shapes of large models, as folders with a config and a tokenizer but no weights."""

import json

from tests.support.tiny import BOS, EOS, byte_tokenizer

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}  # Llama 3.1's

_QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "dtype": "bfloat16",
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_HYBRID_SIZES = (*_SIZES, "num_key_value_heads", "linear_num_value_heads", "tie_word_embeddings")
HYBRID_SHAPES = {
    "0.8B": (1024, 3584, 24, 8, 2, 16, True),
    "9B": (4096, 12288, 32, 16, 4, 32, False),
}  # Qwen3.5's


def config_json(name):
    if name in HYBRID_SHAPES:
        return _QWEN_3_5 | dict(zip(_HYBRID_SIZES, HYBRID_SHAPES[name], strict=True))
    return _LLAMA_3 | dict(zip(_SIZES, SHAPES[name], strict=True))


def write_shape(folder, name):
    (folder := folder / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_json(name)))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
