"""What the log, the timings and the status say after a fault."""

import asyncio
import logging

import pytest

from kvbaton import KvbatonError
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL, GroupInfo
from kvbaton.router.workers.events import MAX_LOSSES, MAX_OTHERS, EventLog
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.membership import MISSED_SECONDS, Membership
from kvbaton.simulation.clock import run_simulation
from kvbaton.simulation.mesh import wait_until
from kvbaton.simulation.ranks import Costs
from tests.support.engine import ONE_PART
from tests.support.request_log import fields_of
from tests.support.simulation import mesh_of

LONG = {"max_tokens": 200, "ignore_eos": True}
SLOW_RESTART = Costs(restart=20)


@pytest.fixture
def lines(errors, caplog):
    """lines() gives the fields of each request's line so far."""
    logging.disable(logging.NOTSET)
    caplog.set_level(logging.INFO, "kvbaton")
    return lambda: [fields_of(message) for message in caplog.messages if message.startswith("request ")]


def busy(groups):
    return next((group for group in groups if group.is_up and group.role.requests), None)


def kinds(status):
    return [(event["kind"], event["id"]) for event in status["events"]]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    ("fault", "decode", "lost_seconds"),
    [("kill", 1, (20, 21)), ("kill", 2, (0.001, 0.2)), ("pause", 2, (0.9, 1.3)), ("drain", 2, (0.001, 0.2))],
)
def test_the_time_lost_with_a_decode_group_is_failover(tiny, lines, fault, decode, lost_seconds, n):
    """A pause is noticed after ten of the watchdog's ticks, of which the first has already begun."""

    async def main():
        async with mesh_of(tiny(), costs=SLOW_RESTART, decode=decode, remote_prefill="always") as mesh:
            undisturbed = (await mesh.client.generate([1] * 50, n=n, **LONG)).timings
            answering = asyncio.create_task(mesh.client.generate([2] * 50, n=n, **LONG))
            await asyncio.sleep(0.2)
            id = (victim := busy(mesh.decode)).role.worker.info.id
            victim.pause(5) if fault == "pause" else getattr(victim, fault)()
            timings = (await answering).timings
        assert undisturbed["failover"] == 0
        assert lost_seconds[0] < timings["failover"] < lost_seconds[1]
        assert timings | {"failover": 0} == pytest.approx(undisturbed, abs=0.05)
        _, line = lines()
        assert line["total_ms"] == pytest.approx(1000 * sum(timings.values()), abs=2)
        assert (line.get("lost"), line["recoveries"]) == ((None, 0) if fault == "drain" else (id, 1))

    run_simulation(main())


def test_a_prompt_s_lost_work_is_failover_and_its_second_run_is_prefill(tiny, lines):
    async def main():
        async with mesh_of(tiny(), prefill=2, remote_prefill="always") as mesh:
            undisturbed = (await mesh.client.generate([1] * 4000, max_tokens=5)).timings
            answering = asyncio.create_task(mesh.client.generate([2] * 4000, max_tokens=5))
            await asyncio.sleep(0.3)
            id = (victim := busy(mesh.prefill)).role.worker.info.id
            victim.kill()
            timings = (await answering).timings
        assert timings == pytest.approx(undisturbed | {"failover": 0.3}, abs=0.05)
        assert lines()[1]["lost"] == id

    run_simulation(main())


def test_a_request_that_no_group_came_for_has_its_wait_and_its_reason(tiny, lines):
    async def main():
        async with mesh_of(tiny(), costs=Costs(restart=99), prefill=0) as mesh:
            mesh.decode[0].kill()
            await asyncio.sleep(0.1)
            with pytest.raises(KvbatonError):
                await mesh.client.generate([1], max_tokens=5)
        (line,) = lines()
        assert (line["status"], line["outcome"], line["queue_ms"]) == (503, "failed", 30_000)
        assert line["reason"].startswith("No decode group with room for 6 tokens came in 30 s.")

    run_simulation(main())


def test_a_loss_degrades_the_mesh_until_the_restart_and_is_still_listed_a_minute_later(tiny, lines, caplog):
    async def main():
        async with mesh_of(tiny(), costs=SLOW_RESTART, decode=2) as mesh:
            status = await mesh.client.status()
            assert (status["events"], status["problems"]) == ([], [])
            mesh.prefill[0].kill()
            await asyncio.sleep(0.1)
            mesh.decode[0].kill()
            await asyncio.sleep(0.1)
            status = await mesh.client.status()
            assert (status["ready"], status["decode"]["size"]) == (True, 2)
            assert status["problems"] == ["No prefill group is ready.", "Only 1 of 2 decode groups is ready."]
            await asyncio.sleep(60)
            status = await mesh.client.status()
        assert status["problems"] == []
        assert kinds(status) == [
            ("loss", "prefill-0-1"),
            ("loss", "decode-0-1"),
            ("restart", "prefill-0-2"),
            ("restart", "decode-0-2"),
        ]
        assert status["events"][-1]["message"].startswith("decode-0-2 has replaced decode-0-1, after 20.")
        assert ("Nothing has replaced decode-0-1" in caplog.text, "TLS" in caplog.text) == (True, False)

    run_simulation(main())


def test_drains_are_no_losses_and_do_not_push_one_out_of_the_list(tiny):
    async def main():
        async with mesh_of(tiny(), decode=2) as mesh:
            for fault in ["kill"] * (MAX_LOSSES + 1) + ["drain"] * MAX_OTHERS:
                starts = mesh.decode[0].starts
                getattr(mesh.decode[0], fault)()
                await wait_until(lambda starts=starts: mesh.decode[0].starts > starts and mesh.is_whole())
            found = [kind for kind, _ in kinds(await mesh.client.status())]
        assert (found[:MAX_LOSSES], len(found)) == (["loss"] * MAX_LOSSES, MAX_LOSSES + MAX_OTHERS)
        assert found[-3:] == ["drain", "drain", "restart"]

    run_simulation(main())


def test_a_lost_group_that_nothing_replaces_is_missed_for_an_hour_or_while_its_pool_is_empty():
    now, events = 0, EventLog()
    membership = Membership(events, {"prefill": 0, "decode": 0}, lambda: now)
    membership.on_left(WorkerGroup(GroupInfo(id="a", role=ROLE_PREFILL), ONE_PART, ""), is_silent=False)
    assert membership.size("prefill", 2) == 3
    now = MISSED_SECONDS + 1
    assert (membership.size("prefill", 2), membership.size("prefill", 0)) == (2, 1)
    for size in (1, 0):
        membership.on_launcher_size("prefill", size)
    assert (membership.size("prefill", 0), events.recent()[-1].kind) == (0, "resize")


def test_a_group_that_freezes_while_it_drains_is_a_loss():
    events, group = EventLog(), WorkerGroup(GroupInfo(id="a", role=ROLE_PREFILL), ONE_PART, "")
    group.draining = True
    Membership(events, {"prefill": 0, "decode": 0}, lambda: 0).on_left(group, is_silent=True)
    assert (events.is_lost("a"), events.is_lost("b")) == (True, False)
