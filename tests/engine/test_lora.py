"""LoRA adapters, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.cli.options import parse
from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.adapters import open_adapters
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import EngineSettings
from tests.support.backends import DEVICES, NATIVE, NATIVE_PARAMS, OfflineEngine
from tests.support.mesh import fresh_prompt
from tests.support.tiny import assert_half_precision_parity, assert_parity

GREEDY = {"max_tokens": 6, "temperature": 0}
ATTENTION = ["q_proj", "v_proj", "o_proj"]


def assert_each_has_parity(model, lora, kernels, prompt_tokens=70):
    """They all have the same prompt, in the same steps and then from the prefix cache."""
    engine, prompt = OfflineEngine(model, kernels, batch_tokens=100, lora=lora), fresh_prompt(prompt_tokens)
    ids = [*range(len(lora), -1, -1), 1]
    for _ in range(1 + (kernels in (*NATIVE, "torch"))):
        for id, generated in zip(
            ids, engine.generate(*((prompt, GREEDY | {"adapter": i}) for i in ids)), strict=True
        ):
            assert_parity((model, lora[id - 1]) if id else model, prompt, generated)


@pytest.mark.parametrize("kernels", [*NATIVE_PARAMS, "torch", *DEVICES])
def test_different_adapters_and_the_base_share_a_step(tiny, adapter, kernels):
    model = tiny("llama2", num_hidden_layers=2)
    patterns = {"rank_pattern": {"1.self_attn.v_proj": 70}, "alpha_pattern": {"up_proj": 1, ".*0.*": 9}}
    lora = [
        adapter(model),
        adapter(model, seed=1, r=3, use_rslora=True, target_modules=["v_proj", "up_proj"], **patterns),
        adapter(model, seed=2, r=1, target_modules=["k_proj", "down_proj"], layers_to_transform=[0]),
    ]
    assert_each_has_parity(model, lora, kernels, 70 if kernels in (*NATIVE, "torch") else 4)


@pytest.mark.parametrize("kind", ["phi4", "gemma3", "granite", "qwen3_moe"])
def test_other_families(tiny, adapter, kind):
    options = {"target_modules": ATTENTION} if "moe" in kind else {}
    assert_each_has_parity(tiny(kind), [adapter(tiny(kind), **options)], NATIVE[0])


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("qwen3_5", "all-linear"),
        ("qwen3_5", ["q_proj"]),  # which the last layer lacks
        ("qwen3_5_moe", r".*shared_expert(_gate|\..*_proj)"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("granite4", ["in_proj", "q_proj", "input_linear", "output_linear"]),
        ("nemotron_h", r".*(in_proj|o_proj|latent_proj|(mixer|shared_experts)\.(up|down)_proj)"),
        ("lfm2", "all-linear"),
    ],
)
def test_hybrids(tiny, adapter, kind, targets):
    assert_each_has_parity(tiny(kind), [adapter(tiny(kind), target_modules=targets)], NATIVE[0])


@pytest.mark.parametrize("kernels", [*NATIVE_PARAMS, "torch"])
def test_parity_in_half_precision(tiny, adapter, kernels):
    lora, prompt = adapter(tiny()), fresh_prompt(50)
    engine = OfflineEngine(tiny(), kernels, torch.bfloat16, lora=[lora])
    (generated,) = engine.generate((prompt, {"max_tokens": 60, "adapter": 1}))
    assert_half_precision_parity((tiny(), lora), prompt, generated, torch.bfloat16)


@pytest.mark.parametrize("kernels", NATIVE_PARAMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, "int8", "w4a8"])
def test_results_are_bit_identical_whatever_shares_the_step(tiny, adapter, dtype, kernels):
    lora = [adapter(tiny()), adapter(tiny(), seed=1, r=20, target_modules=ATTENTION)]
    lengths_and_adapters = [(290, 1), (5, 0), (40, 2), (1, 1), (33, 0)]
    requests = [(fresh_prompt(n), {"max_tokens": 9, "adapter": id}) for n, id in lengths_and_adapters]
    together = OfflineEngine(tiny(), kernels, dtype, threads=3, batch_tokens=500, lora=lora).generate(
        *requests
    )
    alone = OfflineEngine(tiny(), kernels, dtype, threads=1, batch_tokens=17, lora=lora)
    assert [alone.generate(request)[0] for request in requests] == together
    assert OfflineEngine(tiny(), kernels, dtype).generate(requests[1]) == together[1:2]


def open_one(model, folder):
    settings = EngineSettings.without_env(model="m", lora=[f"mine={folder}"])
    return open_adapters(settings, ModelFiles.open(str(model)).config)[0]


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_the_digest_follows_the_weights_and_their_scaling(tiny, adapter):
    same = [adapter(tiny()), change_config(adapter(tiny()), lora_dropout=0.1)]
    others = [adapter(tiny(), seed=1), change_config(adapter(tiny()), lora_alpha=7)]
    digests = [open_one(tiny(), folder).digest for folder in same + others]
    assert (digests[0] == digests[1], len(set(digests))) == (True, 3)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"peft_type": "IA3"},
        {"an_option_of_a_later_release": True},
        {"rank_pattern": {"(": 2}},
        {"r": 0},
    ],
    ids=str,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tiny, adapter, change):
    with pytest.raises(KvbatonError, match=f"--lora mine: .*{next(iter(change))}"):
        open_one(tiny(), change_config(adapter(tiny()), **change))


@pytest.mark.parametrize(
    "sizes", [{"hidden_size": 32}, {"num_hidden_layers": 2}, {"num_hidden_layers": 6}], ids=str
)
def test_an_adapter_of_another_model_is_refused(tiny, adapter, sizes):
    other = tiny(**sizes)
    with pytest.raises(KvbatonError, match=f"--lora mine: It is for another model.*{other.name}"):
        open_one(tiny(), adapter(other, target_modules=ATTENTION))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "target"), [("llama2", "lm_head"), ("llama2", "embed_tokens")])
def test_a_matrix_that_takes_no_adapter_is_refused_by_name(tiny, adapter, kind, target):
    with pytest.raises(KvbatonError, match=f"{target}.* is not supported"):
        open_one(tiny(kind), adapter(tiny(kind), target_modules=["q_proj", target]))


def test_an_adapter_of_a_multimodal_model_changes_its_text_model(tiny, adapter):
    folder = adapter(model := tiny("gemma3"))
    expected, weights = open_one(model, folder), load_file(path := folder / "adapter_model.safetensors")
    vision = "base_model.model.model.vision_tower.encoder.layers.9.self_attn.q_proj.lora_A.weight"
    renamed = {name.replace(".layers.", ".language_model.layers."): each for name, each in weights.items()}
    save_file(renamed | {vision: torch.ones(4, 7)}, path)
    assert open_one(model, folder).modules.keys() == expected.modules.keys()


def test_weights_that_change_or_are_not_finite_are_refused(tiny, adapter):
    opened = open_one(tiny(), folder := adapter(tiny()))
    assert opened.digest
    save_file({name: each / 0 for name, each in load_file(opened.weights).items()}, opened.weights)
    with pytest.raises(KvbatonError, match="changed while"):
        opened.check_unchanged()
    with pytest.raises(KvbatonError, match="q_proj are not finite"):
        OfflineEngine(tiny(), "torch", lora=[folder])


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_missing_or_damaged_file_is_named(tiny, adapter, file):
    (path := adapter(tiny()) / file).write_bytes(b"{cut")
    with pytest.raises(KvbatonError, match=file):
        open_one(tiny(), path.parent)
    path.unlink()
    with pytest.raises(KvbatonError, match=f"has no {file}"):
        open_one(tiny(), path.parent)


def test_the_flag_passes_through_the_environment(monkeypatch):
    given = parse(EngineSettings, {"model": "m", "lora": ["a/b=/my adapters/lr=1,r=2", "c=owner/name"]})
    monkeypatch.setenv("KVBATON_LORA", given.environment()["KVBATON_LORA"])
    assert EngineSettings(model="m").lora == given.lora
    for wrong in (["/a/path"], ["a=1", "a=2"], ["=1"]):
        with pytest.raises(KvbatonError, match="--lora"):
            parse(EngineSettings, {"model": "m", "lora": wrong})
