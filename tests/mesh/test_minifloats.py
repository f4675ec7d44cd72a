"""One checkpoint with MXFP4, NVFP4 and each kind of FP8, through a hand-off and a failover."""

import signal

import pytest

from tests.support.faults import LONG, assert_undisturbed, busy_group, signalled, start_stream
from tests.support.mesh import EXACT, Mesh, fresh_prompt
from tests.support.quantized import write_compressed
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
HAND_OFF = ["--remote-prefill", "always", "--max-batch-tokens", 48, "--kv-blocks", 256]
PRESETS = {"MXFP4A16": {}, "FP8_BLOCK": {"block_structure": [16, 32]}, "FP8_DYNAMIC": {}, "MXFP8": {}}


@pytest.fixture(scope="module")
def checkpoints(tiny, tmp_path_factory):
    """Each layer has a format of its own, and the last is NVFP4."""
    others = [(name, [rf"re:model\.layers\.{i}\..*_proj$"], PRESETS[name]) for i, name in enumerate(PRESETS)]
    source = tiny("llama2", intermediate_size=160, num_hidden_layers=len(others) + 1)
    return write_compressed(source, tmp_path_factory.mktemp("formats"), "NVFP4", others)


def test_a_hand_off_between_slices_that_cut_the_groups(checkpoints):
    quantized, plain = checkpoints
    with Mesh(quantized, *HAND_OFF, "--prefill-tp", 3, "--decode-tp", 2) as mesh:
        (choice,) = mesh.client.generate(prompt := fresh_prompt(100), max_tokens=12, **EXACT).choices
        assert_parity(plain, prompt, choice)
        assert mesh.computed("decode") == 11  # so the prompt was not recomputed


def test_a_failover_changes_no_token(checkpoints):
    with Mesh(checkpoints[0], *HAND_OFF, "--decode", 2, "--dtype", "bfloat16") as mesh:
        stream, events = start_stream(mesh.client, prompt := fresh_prompt(100), **LONG)
        with signalled(busy_group(mesh, "decode")["pids"][0], signal.SIGKILL):
            events += stream
        assert_undisturbed(mesh, prompt, LONG, events)
        assert mesh.router_total("kvbaton_recoveries_total") > 0
