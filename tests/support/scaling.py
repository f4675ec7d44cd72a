"""A scenario of scaling and updating under load, which every executor must pass."""

import torch

from tests.support.load import steady_load
from tests.support.mesh import EXACT, alive, fresh_prompt, wait_until
from tests.support.tiny import chosen, oracle_logprobs


def generating_model(prompt, choice, models):
    """The one model that reproduces all of the choice's logprobs. With mixed KV, neither model would."""
    tokens, logprobs = choice.token_ids, torch.tensor(choice.logprobs)
    (model,) = (
        m for m in models if chosen(oracle_logprobs(m, prompt, tokens), tokens).allclose(logprobs, atol=1e-3)
    )
    return model


def assert_scales_and_updates(mesh, new_model, run):
    """Scales from 1+1 groups to 2+2 and back, then updates the weights.

    No request may fail, and each must be generated entirely by one model.
    """

    def request():
        return (prompt := fresh_prompt(80)), mesh.client.generate(prompt, max_tokens=100, **EXACT).choices[0]

    def change(*command):
        done = run(*command, "--address", mesh.grpc)
        assert done.returncode == 0, done.stderr
        seen = len(answers)
        wait_until(lambda: len(answers) >= seen + 8, "more answers", 90)
        return mesh.groups()

    with steady_load(request, 4, rest=2) as answers:
        grown = change("scale", "--prefill", 2, "--decode", 2)
        assert [group["role"] for group in grown] == ["prefill"] * 2 + ["decode"] * 2
        wait_until(lambda: all(g["prompt_seconds"] or g["kv_bytes_received"] for g in mesh.groups()), "work")
        shrunk = change("scale", "--prefill", 1, "--decode", 1)
        assert [group["role"] for group in shrunk] == ["prefill", "decode"]
        updated = change("update", new_model)
    assert [group["role"] for group in updated] == ["prefill", "decode"]
    assert not any(alive(pid) for group in grown + shrunk for pid in group["pids"])
    assert mesh.received()
    assert not mesh.router_total("kvbaton_requests_total", outcome="failed")
    assert not mesh.router_total("kvbaton_recoveries_total")
    mesh.assert_clean()
    models = [generating_model(prompt, choice, [mesh.model, new_model]) for prompt, choice in answers]
    assert (models[0], models[-1]) == (mesh.model, new_model)
