"""A stream outlives its groups, with real signals to real processes.

Each kind of fault is here once. tests/simulation has them in every combination, and at every moment.
"""

import os
import signal
from contextlib import ExitStack

import openai
import pytest

from kvbaton import Code
from kvbaton.launch.supervisor import next_backoff
from tests.support.faults import LONG, SAMPLED, assert_undisturbed, busy_group, signalled, start_stream
from tests.support.mesh import KVBATON, Mesh, alive, code_of, fresh_prompt, frozen, metric, run, wait_until

RECOVERIES = "kvbaton_recoveries_total"
CRASH_ON_POISON = """
import os, sys
if "serve" in sys.orig_argv:  # the groups are its forks
    from kvbaton.engine.models.runner import ModelRunner
    run = ModelRunner.run
    ModelRunner.run = lambda self, step: os._exit(70) if 66 in step.batch.tokens else run(self, step)
"""


def test_restarts_back_off_until_one_serves_a_while():
    pauses = [0.0]
    for served in [0, 0, 1, 0, 0, 0, 0, 0, 60]:
        pauses.append(next_backoff(pauses[-1], served))
    assert pauses[1:] == [0.25, 0.5, 1, 2, 4, 8, 16, 16, 0.25]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "n"), [(signal.SIGKILL, 3), (signal.SIGSTOP, 1)])
def test_a_decode_group_is_lost_in_mid_stream(spare, number, n):
    options, before = LONG | {"n": n, "stop": "never said"}, spare.router_total(RECOVERIES)
    stream, events = start_stream(spare.client, prompt := fresh_prompt(100), **options)
    with signalled(busy_group(spare, "decode")["pids"][0], number):
        events += stream
    assert_undisturbed(spare, prompt, options, events)
    assert spare.router_total(RECOVERIES) > before


@pytest.mark.slow
@pytest.mark.parametrize(("role", "number"), [("prefill", signal.SIGKILL), ("decode", signal.SIGSTOP)])
def test_a_group_is_lost_while_the_prompt_is_computed_and_pulled(spare, role, number):
    def pulled():
        return spare.total("decode", "kvbaton_kv_pulled_tokens_total")

    options, before = SAMPLED | {"n": 2, "max_tokens": 20}, (spare.router_total(RECOVERIES), pulled())
    events = [next(stream := spare.client.stream(prompt := fresh_prompt(8100), **options))]
    victim = busy_group(spare, role)["pids"][0]
    wait_until(lambda: pulled() > before[1], "a pull")
    with signalled(victim, number):
        events += stream
    assert_undisturbed(spare, prompt, options, events)
    assert spare.router_total(RECOVERIES) > before[0]


@pytest.mark.slow
def test_a_prefill_group_freezes_after_the_first_token_with_its_kv_unpulled(spare):
    prefills, decodes = ([g["pids"][0] for g in spare.groups(role)] for role in ("prefill", "decode"))
    options = SAMPLED | {"max_tokens": 20}
    with ExitStack() as stack:
        thaw_prefills = stack.enter_context(frozen(*prefills))
        events = [next(stream := spare.client.stream(prompt := fresh_prompt(100), **options))]
        busy_group(spare, "decode")
        with frozen(*decodes):
            thaw_prefills()
            events.append(next(stream))
            stack.enter_context(frozen(busy_group(spare, "prefill")["pids"][0]))
        events += stream
    assert_undisturbed(spare, prompt, options, events)


@pytest.mark.slow
def test_a_thawed_group_serves_again(spare):
    group = spare.groups("decode")[0]
    with frozen(*group["pids"]):
        wait_until(lambda: len(spare.groups("decode")) == 1, "the router to notice", 10)
    spare.wait_until_whole(4, 2)
    for _ in range(2):
        spare.client.generate(fresh_prompt(50), max_tokens=3, ignore_eos=True)
    (back,) = (g for g in spare.groups() if g["id"] == group["id"])
    assert back["kv_bytes_received"] > group["kv_bytes_received"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["command", "SIGTERM"])
def test_a_draining_group_passes_its_streams_on_and_exits(spare, how):
    options = LONG | {"max_tokens": 3000}
    stream, events = start_stream(spare.client, prompt := fresh_prompt(100), **options)
    group = busy_group(spare, "decode")
    (other,) = (g["metrics_address"] for g in spare.groups("decode") if g["id"] != group["id"])
    before = metric(other, "kvbaton_sampled_tokens_total")
    if how == "command":
        assert run("drain", group["id"], "--address", spare.grpc).returncode == 0
    else:
        os.kill(group["pids"][0], signal.SIGTERM)
    events += stream
    assert metric(other, "kvbaton_sampled_tokens_total") > before
    spare.wait_for(f"{group['id']} has drained")
    wait_until(lambda: not alive(group["pids"][0]), "the group to exit")
    assert_undisturbed(spare, prompt, options, events)
    assert "No group has the id" in run("drain", group["id"], "--address", spare.grpc).stderr


@pytest.mark.slow
def test_with_no_spare_a_stream_waits_for_the_restart_of_a_group_that_lost_a_rank(tiny):
    with Mesh(tiny(), "--tp", 2, "--kv-blocks", 256) as mesh:
        options = LONG | {"max_tokens": 400}
        stream, events = start_stream(mesh.client, prompt := fresh_prompt(100), **options)
        os.kill(mesh.group("decode")["pids"][2], signal.SIGKILL)
        assert_undisturbed(mesh, prompt, options, [*events, *stream])
        assert mesh.router_total(RECOVERIES) == 1
        mesh.assert_clean()


@pytest.mark.slow
def test_a_service_that_stays_frozen_is_replaced_and_a_request_without_a_limit_waits_for_it(tiny):
    with (
        Mesh(tiny(), "--prefill", 0, "--liveness-timeout", 1, "--kv-blocks", 4) as mesh,
        frozen(pid := mesh.group("decode")["pids"][0]),
    ):
        wait_until(lambda: not mesh.groups(), "the outage")
        assert mesh.client.generate("a", ignore_eos=True).usage.completion_tokens == 4 * 16 - 2
        assert not alive(pid)


@pytest.mark.slow
def test_a_request_that_crashes_groups_is_tried_alone_and_fails_alone(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_POISON)
    with Mesh(
        tiny(), "--prefill", 0, "--decode", 2, command=KVBATON, env={"PYTHONPATH": str(tmp_path)}
    ) as mesh:
        options = LONG | {"logit_bias": {66: -100}}
        bystanders = [start_stream(mesh.client, [token], **options) for token in (1, 2)]
        with pytest.raises(openai.InternalServerError, match="crashed 2 groups that ran it alone") as caught:
            mesh.openai.with_options(max_retries=2).completions.create(model="tiny", prompt=[66] * 4)
        assert code_of(list, mesh.client.resume(caught.value.request_id)) is Code.INTERNAL
        for token, (stream, events) in enumerate(bystanders, 1):
            assert_undisturbed(mesh, [token], options, [*events, *stream])
        assert mesh.output.count("exited with status 70") == 3
