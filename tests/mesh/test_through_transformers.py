"""Families that have no row, through real services."""

import signal

import pytest
import torch
import transformers

from kvbaton import Completion
from tests.support.faults import busy_group, signalled, start_stream
from tests.support.in_process import InProcessMesh
from tests.support.mesh import EXACT, Mesh
from tests.support.through_transformers import describe_in_this_process, write_model
from tests.support.tiny import assert_parity, oracle

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize("family", ["gpt_neox", "olmo3", "olmoe"])
def test_a_hand_off_and_the_prefix_cache(tmp_path, monkeypatch, family):
    describe_in_this_process(monkeypatch)
    settings = {"remote_prefill": "always", "max_batch_tokens": 48, "kv_blocks": 64, "decode_block_size": 32}
    with InProcessMesh(write_model(tmp_path, family), **settings) as mesh:
        for prompt in (list(range(150)), list(range(170))):
            done = mesh.client.generate(prompt, max_tokens=24, **EXACT)
            assert_parity(mesh.model, prompt, done.choices[0])
        assert done.usage.cached_tokens >= 128
        assert mesh.received() > 0
        assert mesh.computed("decode") == 2 * 23
        for choice in mesh.client.generate([7], n=5, max_tokens=8, seed=1, logprobs=True).choices:
            assert_parity(mesh.model, [7], choice, greedy=False)
        mesh.assert_clean()


def test_the_trained_gpt2_gives_its_text_through_a_hand_off_and_a_failover():
    text, tokenizer = "The capital of France is", transformers.AutoTokenizer.from_pretrained(GPT2)
    flags = "--remote-prefill", "always", "--decode", 2, "--kv-blocks", 64, "--draft-tokens", 0
    with Mesh(GPT2, *flags) as mesh:
        stream, events = start_stream(mesh.client, text, max_tokens=100, **EXACT)
        assert mesh.received() > 0
        with signalled(busy_group(mesh, "decode")["pids"][0], signal.SIGKILL):
            events += stream
        assert mesh.router_total("kvbaton_recoveries_total") == 1
    (choice,), prompt = Completion.of(events).choices, tokenizer.encode(text)
    with torch.no_grad():
        logits = oracle(GPT2)(torch.tensor([prompt + choice.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    assert choice.text == tokenizer.decode(logits.argmax(-1))
    assert choice.text.startswith(" the capital of the French Republic")
