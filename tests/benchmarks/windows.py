"""KV held and handed off for a long prompt: `python -m tests.benchmarks.windows [TOKENS] [FLAG…]`.

The model has Gemma 3 1B's shape and random weights, but a small vocabulary. It is not a test.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from tests.benchmarks.faults import report
from tests.support.mesh import Mesh, fresh_prompt
from tests.support.tiny import BOS, EOS, VOCABULARY, byte_tokenizer

LAYERS, FULL_LAYERS, WINDOW, LAYER_TOKEN_BYTES = 26, 4, 512, 2 * 256 * 2
SHAPE = {"hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": LAYERS, "head_dim": 256}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 32768}
SHAPE |= {"sliding_window": WINDOW, "vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS}


def block_bytes(group):
    """A block of the status has every layer, and the two that pad the windowed layers' pages."""
    return group["block_size"] * (LAYERS + 2) * LAYER_TOKEN_BYTES


def main(tokens="16000", *flags):
    tokens = int(tokens)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        config = transformers.AutoConfig.for_model("gemma3_text", **SHAPE)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        byte_tokenizer().save(f"{folder}/tokenizer.json")
        with Mesh(folder, "--kv-blocks", 400, "--remote-prefill", "always", *flags) as mesh:
            done = thread.submit(mesh.client.generate, fresh_prompt(tokens), max_tokens=64, ignore_eos=True)
            held = {"prefill": 0, "decode": 0}
            while not done.done():
                for group in mesh.groups():
                    held[group["role"]] = max(
                        held[group["role"]], group["kv_blocks_in_use"] * block_bytes(group)
                    )
                time.sleep(0.1)
            needed = (FULL_LAYERS * tokens + (LAYERS - FULL_LAYERS) * WINDOW) * LAYER_TOKEN_BYTES
            report(
                f"{done.result().usage.prompt_tokens} tokens, over the {needed / 1e6:.1f} MB needed",
                held_in_prefill=held["prefill"] / needed,
                held_in_decode=held["decode"] / needed,
                handed_off=mesh.received() / needed,
                without_windows=LAYERS * tokens * LAYER_TOKEN_BYTES / needed,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
