import json
import shutil

import huggingface_hub
import pytest

from kvbaton import KvbatonError
from kvbaton.common.model.families import parse_config
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import config_fingerprint, differences, fingerprint
from kvbaton.common.model.tokenizer_files import eos_ids
from tests.support.tiny import END_OF_TURN, EOS, LLAMA3_ROPE, REAL_MODEL

CONFIG = {"model_type": "llama", "vocab_size": 259, "hidden_size": 64, "intermediate_size": 104}
CONFIG |= {"num_hidden_layers": 3, "num_attention_heads": 8}


def test_old_and_new_config_keys_mean_the_same():
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    old = parse_config(CONFIG | {"rope_theta": 5e4, "rope_scaling": scaling, "torch_dtype": "float16"})
    assert old == parse_config(CONFIG | {"rope_parameters": LLAMA3_ROPE, "dtype": "float16", "head_dim": 8})
    mixer = old.layers[0].mixer
    assert (mixer.rope.type, mixer.rope.theta, old.dtype, mixer.kv_heads) == ("llama3", 5e4, "float16", 8)
    linear = parse_config(CONFIG | {"rope_scaling": {"type": "linear", "factor": 4}})
    assert linear.layers[0].mixer.rope.type == "linear"


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "mistral"}, (4096, 4096, 4096)),
        ({"model_type": "mistral", "sliding_window": None}, (None, None, None)),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0}, (None, None, None)),
        (
            {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 2, "use_sliding_window": True},
            (None, None, 9),
        ),
    ],
)
def test_sliding_windows(config, windows):
    assert tuple(layer.mixer.window for layer in parse_config(CONFIG | config).layers) == windows


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2 is not supported, only llama, mistral, qwen2, qwen3, phi3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "longrope", "long_factor": [1]}}, "must each have 4 values"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "8 experts"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "1 of 3 layers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(config, named):
    with pytest.raises(KvbatonError, match=named):
        parse_config(CONFIG | config)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("qwen2"), tmp_path / "my model")


def test_shards_and_every_eos_id_are_found(folder):
    files = ModelFiles.open(str(folder))
    assert len(files.weights()) > 1
    assert eos_ids(files) == {EOS, END_OF_TURN}


def test_a_config_saved_on_windows_reads_the_same(folder):
    expected, path = ModelFiles.open(str(folder)).config, folder / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert ModelFiles.open(str(folder)).config == expected


@pytest.mark.parametrize("pattern", ["config.json", "tokenizer.json", "model-00002*"])
def test_a_missing_file_is_named(folder, pattern):
    (path,) = folder.glob(pattern)
    path.unlink()
    with pytest.raises(KvbatonError, match=f"has no {path.name}"):
        ModelFiles.open(str(folder)).weights()


def test_the_fingerprint_names_what_differs(tiny, folder):
    def of(path):
        return fingerprint(ModelFiles.open(str(path)))

    original = of(tiny("qwen2"))
    assert differences(original, of(folder)) == []
    assert differences(original, of(tiny("qwen2", seed=1))) == ["weights"]
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 123
    (folder / "config.json").write_text(json.dumps(config))
    assert differences(original, of(folder)) == ["rope"]


@pytest.mark.slow
def test_a_download_is_of_the_commit_that_served_config_json(tiny, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny(), tmp_path / ("1" * 40))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: str(snapshot / name))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, revision, **__: tmp_path / revision)
    assert ModelFiles.open("owner/mirrored").folder == snapshot


def test_a_copy_of_a_hub_model_has_its_fingerprint(tmp_path):
    cached = ModelFiles.open(REAL_MODEL)
    assert fingerprint(cached) == fingerprint(
        ModelFiles.open(str(shutil.copytree(cached.folder, tmp_path / "copy")))
    )


def test_newer_settings_are_part_of_the_fingerprint(tiny):
    def of(model, max_model_len=None):
        return config_fingerprint(ModelFiles.open(str(model), None, max_model_len))

    assert differences(of(tiny("granite")), of(tiny("granite", residual_multiplier=0.5))) == ["config"]
    assert differences(of(tiny("mistral")), of(tiny("mistral", sliding_window=25))) == ["config"]
    assert differences(of(tiny("phi4")), of(tiny("phi4"), 5)) == []
    assert differences(of(tiny("phi4")), of(tiny("phi4"), 4)) == ["rope"]  # LongRoPE's short factors


def test_yarn_extends_a_context_that_the_config_left_as_it_was():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parse_config(CONFIG | {"max_position_embeddings": 32768, "rope_scaling": yarn}).context == 131072


def test_yarn_takes_its_original_context_from_the_top_level_too():
    raw = {"max_position_embeddings": 131072, "original_max_position_embeddings": 32768}
    config = parse_config(CONFIG | raw | {"rope_scaling": {"type": "yarn", "factor": 4.0}})
    assert (config.context, config.layers[0].mixer.rope.original_max_position_embeddings) == (131072, 32768)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_never_ignored(folder, alone):
    (folder / "adapter_config.json").write_text("{}")
    if alone:
        (folder / "config.json").unlink()
    with pytest.raises(KvbatonError, match="PEFT adapter"):
        ModelFiles.open(str(folder))


def test_a_revision_is_resolved_to_one_commit_and_a_cut_download_is_finished(tiny, tmp_path, monkeypatch):
    source, snapshot, asked = tiny("qwen2"), tmp_path / ("2" * 40), []
    shutil.copytree(source, snapshot, ignore=shutil.ignore_patterns("model-00002*"))

    def config_at(_, name, revision):
        asked.append(revision)
        return str(snapshot / name)

    def download(_, revision, allow_patterns):
        for name in allow_patterns:
            if (source / name).is_file():
                shutil.copy(source / name, tmp_path / revision)
        return tmp_path / revision

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", config_at)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    files = ModelFiles.open("owner/pinned", "v2")
    assert all(path.is_file() for path in files.weights())
    assert (asked[0], set(asked[1:]), files.commit) == ("v2", {snapshot.name}, snapshot.name)
