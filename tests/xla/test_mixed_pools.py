"""Groups on XLA's CPU device, beside groups on the native kernels."""

import pytest

from tests.support.mesh import EXACT, Mesh, fresh_prompt, run
from tests.support.tiny import REAL_MODEL, assert_parity

pytestmark = [pytest.mark.xla, pytest.mark.slow]
HAND_OFF = ["--remote-prefill", "always", "--max-batch-tokens", 8, "--kv-blocks", 32]


@pytest.mark.parametrize("on_xla", ["prefill", "decode"])
def test_the_real_model_gives_the_references_text(on_xla):
    with Mesh(REAL_MODEL, "--dtype", "float32", f"--{on_xla}-device", "xla", *HAND_OFF) as mesh:
        assert {(g["role"] == on_xla, g["device"]) for g in mesh.groups()} == {(True, "xla"), (False, "cpu")}
        assert "Compiling: 0 of" in mesh.output
        prompt = mesh.client.tokenize([{"role": "user", "content": "Why is the sky blue?"}])
        assert_parity(REAL_MODEL, prompt, mesh.client.generate(prompt, max_tokens=16, **EXACT).choices[0])
        assert mesh.received()
        assert mesh.computed("decode") == 15
        mesh.assert_clean()


@pytest.mark.parametrize("layout", ["--prefill-tp 2 --decode-pp 2", "--prefill-pp 2 --decode-tp 2"])
def test_tensor_and_pipeline_parallelism(tiny, layout):
    drafts = ["--draft-model", tiny("qwen2", num_hidden_layers=1, max_window_layers=1)] * (
        "--decode-tp" in layout
    )
    with Mesh(tiny("qwen2"), "--device", "xla", *HAND_OFF, *layout.split(), *drafts) as mesh:
        assert {rank["kernels"] for group in mesh.groups() for rank in group["ranks"]} == {"xla"}
        for prompt in map(fresh_prompt, (3, 90)):
            assert_parity(mesh.model, prompt, mesh.client.generate(prompt, max_tokens=10, **EXACT).choices[0])
        assert mesh.computed("decode") == 2 * 9
        if drafts:
            options = EXACT | {"max_tokens": 40, "logit_bias": {97: 100}}
            assert_parity(
                mesh.model, prompt, mesh.client.generate(prompt, **options).choices[0], greedy=False
            )
        assert bool(mesh.group("decode")["accepted_tokens"]) == bool(drafts)
        mesh.assert_clean()


def test_a_hybrid_s_state_is_handed_off_from_xla(tiny):
    model, layout = tiny("qwen3_5", num_hidden_layers=3), ["--prefill-device", "xla", "--decode-tp", 2]
    with Mesh(model, *layout, *HAND_OFF, "--kv-blocks", 128, "--max-sequences", 2) as mesh:
        prompt = fresh_prompt(40)
        assert_parity(model, prompt, mesh.client.generate(prompt, max_tokens=10, **EXACT).choices[0])
        assert mesh.computed("decode") == 9
        mesh.assert_clean()


def test_the_selftest_passes(tmp_path):
    done = run("selftest", "--device", "xla", "--no-timing", cwd=tmp_path, timeout=280)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout + done.stderr
