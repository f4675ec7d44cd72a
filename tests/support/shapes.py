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


def write_shape(folder, name):
    (folder := folder / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_LLAMA_3 | dict(zip(_SIZES, SHAPES[name], strict=True))))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
