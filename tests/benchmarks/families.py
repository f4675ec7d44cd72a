"""Times a published shape with random weights: `python -m tests.benchmarks.families SHAPE FOLDER`.

It is not a test. The model is written to FOLDER unless it is there. Other flags go to `serve`.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.benchmarks.faults import report
from tests.benchmarks.limits import time_beside_limits
from tests.benchmarks.weights import pss_mb
from tests.support.mesh import Mesh
from tests.support.shapes import tokenizer_of_size

# transformers' defaults are the rest of each shape.
E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_key_value_heads": 1}
E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
E2B |= {"layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7}
SHAPES = {
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gemma-4-E2B": ("gemma4_text", E2B),
    "GLM-4.7-Flash": ("glm4_moe_lite", {"num_hidden_layers": 10}),  # of 47
}


def random_tensors(name, shape, mxfp4):
    """The embeddings outweigh the layers' outputs, so that tokens are spread evenly over the experts."""
    if mxfp4 and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        experts, inputs, outputs = shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint_like(blocks[..., 0], 117, 120)}
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    if "norm" in name or name.endswith("layer_scalar"):
        return {name: tensor.fill_(1)}
    limit = 1 if "embed_tokens" in name else 0 if name.endswith("correction_bias") else 0.01
    return {name: tensor.uniform_(-limit, limit)}


def write(folder, family, keys):
    config, files = transformers.AutoConfig.for_model(family, dtype="bfloat16", **keys), {}
    (tokenizer := tokenizer_of_size(config.vocab_size)).save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    for module in {".".join(name.split(".")[:3]) for name in shapes}:  # a file for each layer
        tensors = {}
        for name in (name for name in shapes if f"{name}.".startswith(f"{module}.")):
            tensors |= random_tensors(name, shapes[name].shape, family == "gpt_oss")
        save_file(tensors, folder / f"{module}.safetensors")
        files |= dict.fromkeys(tensors, f"{module}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    if family == "gpt_oss":
        floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    config.eos_token_id = tokenizer.eos_token_id
    config.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    if not (options.folder / "config.json").exists():
        write(options.folder, *SHAPES[options.shape])
    started, size = time.perf_counter(), sum(f.stat().st_size for f in options.folder.glob("*.safetensors"))
    with Mesh(options.folder, "--draft-tokens", 0, *flags) as mesh:
        report("start", seconds=time.perf_counter() - started, checkpoint_mb=size / 1e6, pss_mb=pss_mb(mesh))
        time_beside_limits(mesh, options.repeats)


if __name__ == "__main__":
    main()
