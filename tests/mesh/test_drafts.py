"""Drafts and quantized formats with real processes: through a hand-off and a failover, with TP and PP."""

import json
import shutil
import signal

import pytest

from kvbaton import Completion
from tests.support.backends import NATIVE, OfflineEngine
from tests.support.faults import signalled, start_stream
from tests.support.mesh import Mesh, fresh_prompt, run
from tests.support.tiny import REAL_MODEL

pytestmark = pytest.mark.slow
HAND_OFF = ["--remote-prefill", "always", "--kv-blocks", 256]
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9, "top_logprobs": 3, "n": 2},
    {"temperature": 0.5, "repetition_penalty": 1.05, "frequency_penalty": 0.02, "stop": "never said"},
    {"regex": "(one two three ){9}", "ignore_eos": False},
]


def accepted(mesh):
    return sum(group["accepted_tokens"] for group in mesh.groups())


def test_a_draft_model_changes_no_token_with_tp_pp_and_a_failover(tiny):
    """The draft model has other weights. The bias makes it agree with the model most of the time."""
    prompt, options = fresh_prompt(70), {"seed": 3, "logprobs": True, "logit_bias": {97: 9}}
    flags = [tiny(), *HAND_OFF, "--tp", 2, "--quantization", "w4a8", "--kv-dtype", "fp8"]
    requests = [{"max_tokens": 60, "ignore_eos": True} | options | each for each in OPTIONS]
    long = {"max_tokens": 600, "ignore_eos": True, "temperature": 0} | options
    with Mesh(*flags, "--draft-tokens", 0) as plain:
        expected = [plain.client.generate(prompt, **each).choices for each in [*requests, long]]
        assert not accepted(plain)
    draft = tiny("qwen3", num_hidden_layers=1, vocab_size=300)
    with Mesh(*flags, "--draft-model", f"./{draft.name}", "--decode-pp", 2, cwd=draft.parent) as mesh:
        assert [mesh.client.generate(prompt, **each).choices for each in requests] == expected[:-1]
        assert accepted(mesh) > 0
        assert [mesh.group(role)["draft_model"] for role in ("prefill", "decode")] == ["", str(draft)]
        stream, events = start_stream(mesh.client, prompt, **long)
        with signalled(mesh.group("decode")["pids"][0], signal.SIGKILL):
            events += stream
        assert Completion.of(events).choices == expected[-1]


def test_the_real_model_copies_text_with_drafts_by_default():
    text = "The quick brown fox jumps over the lazy dog, and then it runs home to its den. " * 3
    with Mesh(REAL_MODEL, *HAND_OFF, "--quantization", "int4") as mesh:
        prompt = mesh.client.tokenize(text)
        (choice,) = mesh.client.generate(prompt, max_tokens=40, temperature=0, logprobs=True).choices
        assert mesh.total("decode", "kvbaton_accepted_tokens_total") == accepted(mesh) > 10
        assert "draft tokens" in run("status", "--address", mesh.grpc).stdout
    (plain,) = OfflineEngine(REAL_MODEL, NATIVE[0], "int4").generate(
        (prompt, {"max_tokens": 40, "temperature": 0})
    )
    assert (choice.token_ids, choice.logprobs) == (plain.token_ids, plain.logprobs)


@pytest.mark.parametrize("command", ["serve", "decode"])
def test_a_draft_model_with_another_tokenizer_is_refused_by_name(tiny, tmp_path, command):
    other = shutil.copytree(tiny(), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = run(
        command, tiny(), "--draft-model", other, "--grpc-port", 0, *["--port", 0] * (command == "serve")
    )
    assert result.returncode
    assert f"--draft-model {other} has another tokenizer" in " ".join(result.stderr.split())
