"""A checkpoint's folder means what it means to transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvbaton.common.model.files import ModelFiles
from kvbaton.engine.models.rope import cos_sin_table
from tests.support.backends import NATIVE, OfflineEngine
from tests.support.mesh import fresh_prompt
from tests.support.tiny import LONG_ROPE, YARN, assert_parity, oracle


def assert_means_the_same(folder, as_folder=None):
    (generated,) = OfflineEngine(folder, NATIVE[0]).generate(
        (prompt := fresh_prompt(40), {"max_tokens": 5, "temperature": 0})
    )
    assert_parity(as_folder or folder, prompt, generated)


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("head", ["different", "equal", "alone"])
def test_a_tied_config_with_a_stored_lm_head(tiny, tmp_path, head):
    def change(weights):
        table = (
            weights.pop("model.embed_tokens.weight")
            if head == "alone"
            else weights["model.embed_tokens.weight"]
        )
        weights["lm_head.weight"] = table.clone()
        if head == "different":
            weights["lm_head.weight"][-100:] *= -3
        return weights

    rewrite_weights(folder := shutil.copytree(tiny("llama3"), tmp_path / "model"), change)
    assert_means_the_same(folder)


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_single_file_wins_over_an_old_index(tiny, tmp_path, shards_remain):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "model")
    for shard in [] if shards_remain else list(folder.glob("model-*")):
        shard.unlink()
    newer = tiny("qwen2", seed=1)
    weights = {name: each for path in newer.glob("model-*") for name, each in load_file(path).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_means_the_same(folder, newer)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_multimodal_gemma(tiny, tmp_path, prefix):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    # As published: RoPE in the old keys, and nothing that has transformers' default.
    for key in (
        "architectures",
        "rope_parameters",
        "layer_types",
        "hidden_activation",
        "tie_word_embeddings",
    ):
        text.pop(key)
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config))
    vision = {"vision_tower.vision_model.post_layernorm.weight": torch.ones(3)}
    rewrite_weights(folder, lambda weights: {prefix + name[6:]: w for name, w in weights.items()} | vision)
    assert_means_the_same(folder, tiny("gemma3"))


@pytest.mark.parametrize(
    ("kind", "rope", "positions"),
    [
        ("yarn", YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}, 99),
        ("yarn", YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, 99),
        ("yarn", YARN | {"attention_factor": 0.9}, 99),
        ("phi4", LONG_ROPE | {"short_factor": [1.0, 1.2, 1.5]}, 4),
        ("phi4", LONG_ROPE | {"factor": None}, 99),
    ],
)
def test_rope_options(tiny, tmp_path, kind, rope, positions):
    folder = shutil.copytree(tiny(kind), tmp_path / "model")
    raw = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | {"rope_parameters": rope}))
    attention = ModelFiles.open(str(folder), None, positions).config.layers[0].mixer
    theirs = type(oracle(tiny(kind)).model.rotary_emb)(transformers.AutoConfig.from_pretrained(folder))
    cos, sin = (each[0].chunk(2, -1)[0] for each in theirs(torch.zeros(1), torch.arange(positions)[None]))
    ours = cos_sin_table(attention.rope, attention.head_size, positions)[:, :, : cos.shape[1]]
    torch.testing.assert_close(ours, torch.stack([cos, sin], 1), atol=2e-5, rtol=0)
