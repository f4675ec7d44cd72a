"""Adapters and quantized checkpoints with real processes: across a hand-off and a failover."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.faults import LONG, assert_undisturbed, signalled, start_stream
from tests.support.mesh import EXACT, Mesh, fresh_prompt
from tests.support.quantized import assert_integer_parity, write_compressed, write_grouped
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
HAND_OFF = ["--remote-prefill", "always", "--max-batch-tokens", 48, "--kv-blocks", 128]


def assert_survives_a_failover(mesh, **options):
    stream, events = start_stream(mesh.client, prompt := fresh_prompt(70), **LONG | options)
    with signalled(mesh.group("decode")["pids"][0], signal.SIGKILL):
        events += stream
    assert_undisturbed(mesh, prompt, LONG | options, events)


def test_adapters_between_unequal_layouts(tiny, adapter):
    model, prompt = tiny("qwen2"), fresh_prompt(70)
    sql, chat = adapter(model), adapter(model, seed=1, r=9, target_modules=["k_proj", "down_proj"])
    expected = {"tiny": model, "sql": (model, sql), "owner/chat": (model, chat)}
    lora = ["--lora", f"sql=./{sql.name}", "--lora", f"owner/chat={chat}"]
    with Mesh(model, *HAND_OFF, *lora, "--prefill-tp", 3, "--decode-pp", 2, cwd=sql.parent) as mesh:

        def generate(name):
            return mesh.client.generate(prompt, model=name, max_tokens=12, **EXACT)

        first = list(map(generate, expected))
        with ThreadPoolExecutor() as pool:
            again = list(pool.map(generate, expected))
        for oracle, done in zip([*expected.values()] * 2, first + again, strict=True):
            assert_parity(oracle, prompt, done.choices[0])
        assert [done.usage.cached_tokens for done in first + again] == [0] * 3 + [64] * 3
        assert mesh.computed("decode") == 6 * 11
        assert mesh.client.get_request(first[1].request_id)["adapter"] == "sql"

        client = openai.OpenAI(base_url=f"http://{mesh.http}/v1", api_key="none")
        cards = [(card.id, card.parent) for card in client.models.list()]
        assert cards == [("tiny", None), ("owner/chat", "tiny"), ("sql", "tiny")]
        assert client.models.retrieve("owner/chat").id == "owner/chat"
        reply = client.completions.create(
            model="sql", prompt=prompt, max_tokens=12, temperature=0, extra_body={"ignore_eos": True}
        )
        assert (reply.model, reply.choices[0].text) == ("sql", first[1].text)
        with pytest.raises(openai.NotFoundError, match="tiny, owner/chat, sql"):
            client.completions.create(model="other", prompt="a")


def test_an_adapter_on_a_gptq_checkpoint_survives_a_failover(tiny, adapter, tmp_path):
    """The new group takes the packed weights that the old one left, and so reads only their shapes."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    quantized, plain = write_grouped(tiny("phi4"), tmp_path, config)
    lora = adapter(plain)
    with Mesh(quantized, *HAND_OFF, "--lora", f"mine={lora}") as mesh:
        assert_survives_a_failover(mesh, model="mine")
        (choice,) = mesh.client.generate(
            prompt := list(range(70)), model="mine", max_tokens=50, **EXACT
        ).choices
        assert_integer_parity((plain, lora), prompt, choice)


@pytest.mark.parametrize("format", ["awq", "gptq", "W8A8", "FP8_DYNAMIC"])
def test_quantized_checkpoints_between_unequal_layouts(tiny, tmp_path, format):
    """With 3 ranks, the shards begin within groups and within packed words."""
    if format in ("awq", "gptq"):
        config = {"quant_method": format, "bits": 4, "group_size": 32, "desc_act": format == "gptq"}
        quantized, plain = write_grouped(tiny("mixtral" if format == "gptq" else "qwen2"), tmp_path, config)
    else:
        quantized, plain = write_compressed(tiny("mistral"), tmp_path, format)
    with Mesh(quantized, *HAND_OFF, "--prefill-tp", 3 if format.islower() else 2) as mesh:
        (choice,) = mesh.client.generate(prompt := list(range(70)), max_tokens=50, **EXACT).choices
        assert mesh.computed("decode") == 49
        assert "no kernel for" not in mesh.output
    if "FP8" in format:
        assert_parity(plain, prompt, choice)
    else:
        assert_integer_parity(plain, prompt, choice, 7 if format == "W8A8" else 16)
