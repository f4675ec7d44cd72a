"""`kvbaton serve` with vLLM's command lines."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from kvbaton import KvbatonError
from kvbaton.cli.main import app
from kvbaton.cli.vllm_flags import RULES
from tests.support.mesh import Mesh


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("m").mkdir()  # or a refused flag would have it looked up on the hub

    def parse(line):
        found = []
        monkeypatch.setattr("kvbaton.launch.serve.serve", found.append)
        app(["serve", *shlex.split(line)], standalone_mode=False)
        return found[0].model_dump(exclude_defaults=True)

    return parse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m -tp 2 -pp=3 --dtype half", {"tp": 2, "pp": 3, "dtype": "float16"}),
        (
            "m --max-model-len 8k --max_num_batched_tokens 2K",
            {"max_model_len": 8000, "max_batch_tokens": 2048},
        ),
        ("m --model-impl vllm", {"model_impl": "native"}),
        ("m --model_impl=transformers", {"model_impl": "transformers"}),
        ("m --max-model-len -1 --revision r --tokenizer-revision r", {"revision": "r"}),
        ("m --gpu-memory-utilization 0.9 --max-num-seqs 4", {"kv_memory_fraction": 0.9, "max_sequences": 4}),
        ("m --served-model-name a b --port 1", {"served_model_name": "a", "model_alias": ("b",), "port": 1}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--api-key k m --api-key=l --insecure", {"api_key": ("k", "l"), "insecure": True}),
        ("--api-key k l -- m", {"api_key": ("k", "l")}),
        ("m --tp 2 --tp 4 --autoscale", {"tp": 4, "autoscale": True}),
        ("m --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        (
            """m --enable-lora --lora-modules a=/x '{"name": "b", "path": "/y"}' --lora c=/z""",
            {"lora": ("a=/x", "b=/y", "c=/z")},
        ),
        (
            """m --speculative-config '{"model": "d", "num_speculative_tokens": 3}'""",
            {"draft_model": "d", "draft_tokens": 3},
        ),
        ("m -sc.method ngram -sc.num_speculative_tokens=2", {"draft_tokens": 2}),
        ("m --speculative-config.method mtp --speculative-config.num_speculative_tokens 1", {}),
        ("""m --speculative-config '{"method": "qwen3_next_mtp"}'""", {}),
        ("""m --allowed-origins '["*", "http://[::1]:1/"]'""", {"allowed_origins": ("*", "http://[::1]:1")}),
        ("m --hf-token --port 1", {"port": 1}),
        ("m -ep --no-decode-expert-parallel", {"expert_parallel": True, "decode_expert_parallel": False}),
        ("m --enable-expert-parallel --no-enable-expert-parallel", {}),
        ("--prefill-expert-parallel m", {"prefill_expert_parallel": True}),
        ("m -q int4", {"quantization": "int4"}),
        ("m --reasoning-parser deepseek_r1", {"reasoning_parser": "deepseek_r1"}),
        ("m --reasoning-parser ''", {}),
        ("""m --structured-outputs-config '{"reasoning_parser": "qwen3"}'""", {"reasoning_parser": "qwen3"}),
        (
            "m --structured-outputs-config.reasoning_parser qwen3 --structured-outputs-config.backend=auto",
            {"reasoning_parser": "qwen3"},
        ),
    ],
)
def test_flags_are_mapped(settings_of, line, expected):
    assert settings_of(line) == {"model": "m"} | expected


def test_a_value_does_not_turn_expert_parallelism_on(settings_of):
    with pytest.raises(KvbatonError, match="takes no value"):
        settings_of("m --enable-expert-parallel=false")


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-prefix-caching",
        "--trust-remote-code",
        "--seed 0",
        "--tokenizer m",
        "--quantization awq",
        "--quantization modelopt",
        "--mamba-ssm-cache-dtype float16",
        "--enable-flashinfer-autotune",
        "--mm-encoder-tp-mode data",
        "--load-format fastsafetensors",
        "-O3",
        "--tokenizer-mode auto",
        "--config-format hf",
        "--chat-template-content-format string",
        "--guided-decoding-backend xgrammar",
        """--structured-outputs-config '{"backend": "guidance", "disable_additional_properties": false}'""",
    ],
)
def test_a_flag_that_is_not_needed_gets_a_note(settings_of, capsys, flags):
    assert settings_of(f"{flags} m") == {"model": "m"}
    assert re.fullmatch(
        rf"kvbaton: {flags.split()[0].rstrip('3')} is not needed: .*\.\n", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--tokenizer other", "in the model's folder"),
        ("--no-enable-prefix-caching", "cache_salt"),
        ("--hf-overrides '{}'", "config.json"),
        ("--cpu-offload-gb 4", "--quantization"),
        ("--tool-call-parser pythonic", "hermes"),
        ("--speculative-config {", "not valid JSON"),
        ("--worker-cls auto", "Leave it out"),
        ("--speculative-config.method dflash", "Leave it out, or see --draft-model"),
        ("--reasoning-parser-plugin parser.py", "no plugins"),
        ("--data-parallel-size-local 4", "--ray-address"),
        ("--max-model-length 5", "Did you mean --max-model-len"),
        ("--port", "needs a value"),
        ("--reasoning-parser granite", "deepseek_r1 or qwen3"),
        ("--structured-outputs-config.reasoning_parser granite", "deepseek_r1 or qwen3"),
        ("--structured-outputs-config.disable_additional_properties true", "additionalProperties"),
        ("--guided-decoding-backend guidance:no-additional-properties", "additionalProperties"),
        ("--tokenizer-mode mistral", "tokenizer.json"),
        ("--config-format mistral", "config.json"),
        ("--chat-template-content-format openai", "joined"),
        ("--config /missing.yaml", "cannot be read"),
    ],
)
def test_a_refusal_says_what_to_do(settings_of, flags, advice):
    with pytest.raises(KvbatonError, match=advice):
        settings_of(f"m {flags}")


@pytest.mark.parametrize(
    "line",
    [
        "m --worker-cls auto",
        "--hf-overrides {} --model m",
        "--cpu-offload-gb 4 m",
        "m --tp 0",
        "--config c.yaml",
        "--nnodes 2 --config c.yaml",
    ],
)
def test_an_unsupported_model_is_reported_before_any_flag(settings_of, line):
    Path("m/config.json").write_text('{"model_type": "other"}')
    Path("c.yaml").write_text("worker-cls: auto\nmodel: m")
    with pytest.raises(KvbatonError, match="model_type other is not supported"):
        settings_of(line)


def test_a_model_is_judged_for_the_impl_that_is_asked_for(settings_of):
    Path("m/config.json").write_text('{"model_type": "gpt2"}')
    for flag in ("--worker-cls auto", "--tp 0"):
        with pytest.raises(KvbatonError, match="model_type gpt2 is not supported, only llama"):
            settings_of(f"m {flag} --model-impl vllm")


@pytest.mark.parametrize("flags", ["--api-kye secret", "--master-addr secret", "--api-key a secret --what"])
def test_a_refused_flag_s_value_is_not_looked_up_as_the_model(settings_of, monkeypatch, flags):
    monkeypatch.setattr("kvbaton.common.model.files._hub_folder", lambda name, _: pytest.fail(name))
    with pytest.raises(KvbatonError, match=r"No such option|--ray-address"):
        settings_of(f"{flags} m")


CONFIG = """# vLLM's settings
model: m
port: 6379
tensor_parallel_size: 2
revision: 0123e45
served-model-name: [a, b]
api-key: old
trust-remote-code: true
enforce-eager: False
insecure: 0
chat-template:
default-chat-template-kwargs: {enable_thinking: false}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_flags_that_the_command_line_overrides(settings_of, tmp_path, encoding, newline):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline=newline)
    assert settings_of(f"-tp 4 --config {path} --api-key new key") == {
        "model": "m",
        "port": 6379,
        "tp": 4,
        "revision": "0123e45",
        "served_model_name": "a",
        "model_alias": ("b",),
        "api_key": ("new", "key"),
        "default_chat_template_kwargs": '{"enable_thinking": false}',
    }


def test_a_templates_variables_have_yamls_types(settings_of, tmp_path):
    lines = "a: off|b: Yes|c: 'false'|d: ~|e: 1_000|f: .5|g: '7'|h: [no, {i: ON}]|j: 2024-07-26|<<: {k: 0x10}"
    (path := tmp_path / "c.yaml").write_text(
        "\n  ".join(["default-chat-template-kwargs:", *lines.split("|")])
    )
    variables = json.loads(settings_of(f"m --config {path}")["default_chat_template_kwargs"])
    expected = {"a": False, "b": True, "c": "false", "d": None, "e": 1000, "f": 0.5, "g": "7"}
    assert variables == expected | {"h": [False, {"i": True}], "j": "2024-07-26", "k": 16}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("max-model-len: 0x1000", {"max_model_len": 4096}),
        ("quantization: off", {}),
        ("hf-token: yes", {}),
        ("allowed-methods: [GET, POST]", {}),
        ("allowed-headers: [a, b]", {}),
        ("limit-mm-per-prompt: [image=1, video=0]", {}),
        ("autoscale: on", {"autoscale": True}),
        ("api-key: [0123, 'no']", {"api_key": ("0123", "no")}),
        ("served-model-name: 1.10", {"served_model_name": "1.10"}),
        ("served-model-name: 'null'", {"served_model_name": "null"}),
        ("structured-outputs-config: {reasoning_parser: qwen3}", {"reasoning_parser": "qwen3"}),
        ("structured-outputs-config.reasoning_parser: qwen3", {"reasoning_parser": "qwen3"}),
        ("structured-outputs-config: {disable_additional_properties: off}", {}),
    ],
)
def test_a_config_files_values_mean_what_they_do_in_vllm(settings_of, tmp_path, monkeypatch, line, expected):
    monkeypatch.setenv("HF_TOKEN", "mine")
    (path := tmp_path / "config.yaml").write_text(line)
    assert (settings_of(f"m --config {path}"), os.environ["HF_TOKEN"]) == ({"model": "m"} | expected, "mine")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("model: {model_id: m, base_args: [-ep]}", "its model_id"),
        ("api-key: yes", "in quotes"),
        ("api-key: off", "in quotes"),
        ("tensor-parallel-size: [1, 2]", "one value"),
        ("default-chat-template-kwargs: &a {b: *a}", "cannot be read"),
    ],
)
def test_a_config_files_unclear_value_is_refused(settings_of, tmp_path, line, advice):
    (path := tmp_path / "config.yaml").write_text(line)
    with pytest.raises(KvbatonError, match=advice):
        settings_of(f"m --config {path}")


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_quantization_fp8_is_accepted_only_for_a_quantized_checkpoint(settings_of, tiny, tmp_path, method):
    with pytest.raises(KvbatonError, match=f"{method}.*--quantization int8"):
        settings_of(f"{tiny()} -q {method}")
    path = shutil.copytree(tiny(), tmp_path / "model") / "config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": method}})
    )
    assert settings_of(f"{path.parent} -q {method}") == {"model": str(path.parent)}


def test_the_docs_name_only_flags_that_are_known():
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    first_column = "".join(re.findall(r"(?m)^\| (.*?) \|", page))
    named = set(re.findall(r"`(--[\w-]+)", first_column))
    assert len(named) > 30
    assert named - {"--model", "--config", "--tokenizer", "--tool-call-parser"} <= set(RULES)


@pytest.mark.slow
def test_a_vllm_command_line_serves_under_each_of_its_names(tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ mood }}")
    flags = ["--served-model-name", "tiny", "b", "--dtype", "half", "--max-model-len", "1k", "--seed", 0]
    flags += ["--chat-template", template, "--default-chat-template-kwargs", '{"mood": "calm"}']
    with Mesh(tiny(), *flags, "--enable-prefix-caching") as mesh:
        assert [(model.id, model.max_model_len) for model in mesh.openai.models.list()] == [
            ("tiny", 1000),
            ("b", 1000),
        ]
        reply = mesh.openai.chat.completions.create(
            model="b", messages=[{"role": "user", "content": ""}], max_tokens=1
        )
        assert (reply.model, reply.usage.prompt_tokens, mesh.group("decode")["dtype"]) == ("b", 4, "float16")
