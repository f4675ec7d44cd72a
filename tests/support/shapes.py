"""The shapes of large models, as folders with a config and a tokenizer but no weights."""

import json
import string
from itertools import islice, product

import transformers
from tokenizers import Tokenizer

from kvbaton.common.model.files import ModelFiles
from tests.support.tiny import BOS, EOS, REAL_MODEL, byte_tokenizer

MARKERS = [f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")]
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


def tokenizer_of_size(size):
    """SmolLM2's, with Qwen's markers. Made-up words fill the other ids, so that every sample has a text."""
    files = ModelFiles.open(REAL_MODEL)
    definition = files.json("tokenizer.json")
    ids = definition["model"]["vocab"]
    words = ("Ġ" + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    for word in islice((word for word in words if word not in ids), size - len(ids) - len(MARKERS)):
        ids[word] = len(ids)
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_tokens(MARKERS)
    template = files.json("tokenizer_config.json")["chat_template"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template
    )
