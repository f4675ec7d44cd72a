"""A group's ranks: the order of their shards, their start-up, and what happens when one dies."""

import asyncio
import os
import random
import signal
from contextlib import ExitStack
from dataclasses import replace

import pytest

from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import fingerprint
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.distributed.executor import RankProcess
from kvbaton.engine.distributed.start_up import start_ranks
from kvbaton.engine.planning.group_plan import plan_group
from tests.support.backends import Generated
from tests.support.engine import give_pages, new_sequence
from tests.support.mesh import KVBATON, Mesh, Process, alive, fresh_prompt, http, run, services_of, wait_until
from tests.support.namespaces import OWN_PIDS, UNSHARE, needs_namespaces
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow


async def generate_on_ranks(model, prompt, ordinals, pp, command=None):
    """Starts rank processes whose collective numbers them as `ordinals` says."""
    files = ModelFiles.open(str(model))
    settings = WorkerSettings(model="", tp=len(ordinals) // pp, pp=pp, kv_blocks=8)
    group_plan = plan_group(files.config, settings, [this_host()])
    placements = [
        replace(placement, ordinal=ordinal)
        for placement, ordinal in zip(group_plan.placements, ordinals, strict=True)
    ]
    sequence = new_sequence(prompt, max_tokens=10, temperature=0, logprobs=True)
    give_pages(sequence, range(8))
    generated = Generated()
    with ExitStack() as stack:
        ranks = [stack.enter_context(Process("rank", command=command)) for _ in placements]
        processes = [
            RankProcess(r.wait_for(r"ready at (\S+)")[1], "127.0.0.1", asyncio.Event().wait) for r in ranks
        ]
        async with start_ranks(
            replace(group_plan, placements=placements), processes, files, fingerprint(files), settings
        ) as remote_ranks:
            for start in [0, *range(len(prompt), len(prompt) + 9)]:
                sampled = await remote_ranks.run(
                    prepare_input([Chunk(sequence, start, len(sequence.tokens), (0,))], 16)
                )
                sequence.tokens += sampled.tokens
                generated.token_ids += sampled.tokens
                generated.logprobs += sampled.logprobs
    return generated, remote_ranks.infos, [rank.process.pid for rank in ranks]


async def test_shards_follow_the_collectives_order_and_not_the_launchers(tiny):
    ordinals = [2, 0, 1, 1, 2, 0]
    generated, infos, pids = await generate_on_ranks(tiny(), prompt := fresh_prompt(40), ordinals, pp=2)
    assert_parity(tiny(), prompt, generated)
    assert [info.pid for info in infos] == [pids[index] for index in (1, 2, 0, 5, 3, 4)]


@needs_namespaces
async def test_ranks_that_share_no_memory_sum_over_gloo_to_the_same_bits(tiny):
    prompt, ordinals = fresh_prompt(40), random.Random(0).sample(range(3), 3)
    together, shared, _ = await generate_on_ranks(tiny(), prompt, ordinals, 1)
    apart, networked, _ = await generate_on_ranks(
        tiny(), prompt, ordinals, 1, [*UNSHARE, *OWN_PIDS, *KVBATON]
    )
    assert (shared[0].all_reduce, networked[0].all_reduce, apart) == ("shared memory", "gloo", together)


def test_a_collective_on_the_wrong_interface_names_the_setting(tiny):
    done = run("decode", tiny(), "--tp", 2, "--collective-interface", "nosuch0")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot listen on the interface nosuch0. Set --collective-interface" in done.stderr


@pytest.mark.parametrize("when", ["loading", "serving"])
def test_ranks_do_not_outlive_a_killed_parent(tiny, when):
    shared_memory = set(os.listdir("/dev/shm"))
    with Process("decode", tiny(), "--tp", 2) as group:
        ranks = wait_until(lambda: (pids := services_of(group.process.pid))[1:] and pids, "the ranks")
        if when == "serving":
            group.wait_for("ready at")
        group.process.kill()
        wait_until(lambda: not any(map(alive, ranks)), "the ranks to die", 10)
    assert set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.parametrize(
    ("signal_number", "cause"),
    [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "has been silent for 3 s")],
)
def test_a_dead_or_frozen_rank_takes_its_group_out_of_service_with_the_cause(tiny, signal_number, cause):
    with Mesh(tiny(), "--prefill", 0, "--tp", 2) as mesh:
        pids = mesh.group("decode")["pids"]
        os.kill(pids[2], signal_number)
        wait_until(lambda: http(f"http://{mesh.http}/health")[0] == 503, "health to fail", 10)
        mesh.wait_for(rf"Rank 1 on \S+ \(pid {pids[2]}\) {cause}", 10)
        wait_until(lambda: not any(map(alive, pids)), "the group to end", 10)
