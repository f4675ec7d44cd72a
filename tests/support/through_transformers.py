"""Tiny random checkpoints of families that have no row, and an engine that serves them."""

import copy
import json
import subprocess

import torch
import transformers

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.transformers_config import REFUSED
from kvbaton.engine.distributed.loaded_model import load_model
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.transformers_impl.describe import describe
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Shard
from tests.support.backends import OfflineEngine, make_backend
from tests.support.engine import new_scheduler
from tests.support.tiny import BOS, EOS, TEMPLATE, VOCABULARY, byte_tokenizer, randomize

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
SIZES |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2}
WITHOUT_ROW = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gptj": {"rotary_dim": 8},
    "falcon": {},
    "opt": {"ffn_dim": 104, "word_embed_proj_dim": 48},
    "phi": {"qk_layernorm": True},
    "olmo2": {},
    "olmo3": WINDOWS,
    "starcoder2": {"sliding_window": 40},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "stablelm": {"use_qkv_bias": True},
    "gemma": {"head_dim": 32},
    "glm4": {"head_dim": 16},
    "helium": {"head_dim": 16},
    "exaone4": WINDOWS,
    "ernie4_5": {"head_dim": 16},
    "granite_swa": WINDOWS,  # it has sinks
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 56},
}


def write_model(folder, family, **overrides):
    keys = copy.deepcopy(SIZES | WITHOUT_ROW.get(family, {}) | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **keys))
    randomize(model)
    with torch.no_grad():
        for module in model.modules():  # not all have `norm` in their names
            if isinstance(module, torch.nn.LayerNorm) and module.weight is not None:
                module.weight.normal_(1, 0.15)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def describe_in_this_process(monkeypatch):
    """A new process would take seconds to import transformers."""

    def ask(config_json):
        try:
            return subprocess.CompletedProcess([], 0, describe(json.loads(config_json)).to_json())
        except KvbatonError as error:
            return subprocess.CompletedProcess([], REFUSED, error.message)

    monkeypatch.setattr("kvbaton.common.model.transformers_config._ask", ask)


class TransformersEngine(OfflineEngine):
    def __init__(self, model, kernels, dtype="float32", batch_tokens=48, quantization="none", threads=1):
        files = ModelFiles.open(str(model), impl="transformers")
        backend, alone = make_backend(kernels, threads, quantization), ProcessGroups(Shard(files.config))
        sizes = EngineSizes(dtype, dtype, 16, 128, 1024, batch_tokens)
        self.runner = load_model(Checkpoint(files.weights()), backend, sizes, alone).runner
        self.scheduler = new_scheduler(128, 16, batch_tokens, 64, files.config.cache)
