"""The sandbox, with real processes."""

import asyncio
import os
import signal
import sys
from functools import partial

import psutil
import pytest

from kvbaton import Code, KvbatonError
from kvbaton.common import limits
from kvbaton.common.fair_semaphore import FairSemaphore
from kvbaton.common.sandbox import pool
from kvbaton.common.sandbox.pool import Level, TooCostly
from kvbaton.simulation.mesh import wait_until
from tests.support import sandboxed
from tests.support.mesh import alive


def spinning(seconds, started=None):
    return partial(sandboxed.spin, seconds=seconds, started=started)


@pytest.fixture
def sandbox(open_sandbox):
    return open_sandbox(list)


async def test_a_crash_or_a_limit_fails_that_call_alone(open_sandbox, monkeypatch):
    monkeypatch.setattr(pool, "LEVELS", (Level(0.05, 0, 4), Level(0.2, 5, 2)))
    sandbox = open_sandbox(list)
    session, _ = await sandbox.open("a", partial(sandboxed.append, item=1))
    for work in (sandboxed.segfault, spinning(600), partial(sandboxed.allocate, size=limits.SANDBOX_BYTES)):
        with pytest.raises(TooCostly):
            await sandbox.run("a", work)
    assert await sandbox.call(session, partial(sandboxed.append, item=2)) == [1, 2]
    assert sandbox.sessions == {session}


async def test_an_exception_reaches_the_caller_and_the_worker_is_used_again(sandbox):
    worker = await sandbox.run("a", sandboxed.pid)
    with pytest.raises(KvbatonError) as caught:
        await sandbox.run("a", sandboxed.refuse)
    assert (caught.value.message, caught.value.param) == ("No.", "field")
    with pytest.raises(RuntimeError, match=r"(?s)divide_by_zero.*ZeroDivisionError"):
        await sandbox.run("a", sandboxed.divide_by_zero)
    assert await sandbox.run("a", sandboxed.pid) == worker


async def test_slow_work_runs_at_a_lower_priority(sandbox):
    assert await sandbox.run("a", spinning(0.1)) > await sandbox.run("a", spinning(0))


async def test_quick_work_passes_slow_work_which_stops_when_its_caller_leaves(sandbox, tmp_path):
    files = [tmp_path / str(number) for number in range(6)]
    slow = [asyncio.create_task(sandbox.run("a", spinning(600, file))) for file in files]
    await wait_until(lambda: all(file.exists() for file in files))
    assert await sandbox.run("a", sandboxed.pid)
    server = psutil.Process(await sandbox.run("a", sandboxed.pid)).parent()
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    await wait_until(lambda: len(server.children()) == 1, 5)  # the idle one
    assert not sandbox.sessions


async def test_work_does_not_start_if_its_caller_has_left_already(sandbox, tmp_path):
    session, worker = await sandbox.open("a", sandboxed.pid, first_level=2)
    os.kill(worker, signal.SIGSTOP)
    await wait_until(lambda: psutil.Process(worker).status() == psutil.STATUS_STOPPED)
    call = asyncio.create_task(sandbox.call(session, spinning(600, tmp_path / "started")))
    await asyncio.sleep(0)  # it sends the work
    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    os.kill(worker, signal.SIGCONT)
    await wait_until(lambda: not alive(worker))
    assert not (tmp_path / "started").exists()


async def test_a_killed_fork_server_is_replaced_and_closing_leaves_no_process(sandbox):
    session, worker = await sandbox.open("a", sandboxed.pid)
    os.kill(server := psutil.Process(worker).ppid(), signal.SIGKILL)
    await wait_until(lambda: not alive(server))
    other = await sandbox.run("a", sandboxed.pid)
    assert await sandbox.call(session, sandboxed.pid) == worker
    pids = [worker, other, psutil.Process(other).ppid()]
    sandbox.close()
    await wait_until(lambda: not any(map(alive, pids)), 5)


async def test_a_sandbox_that_cannot_start_is_not_the_callers_fault(open_sandbox):
    with pytest.raises(KvbatonError) as caught:
        await open_sandbox(sys.exit).run("a", sandboxed.pid)
    assert caught.value.code is Code.UNAVAILABLE


async def test_tenants_take_turns_at_a_fair_semaphore():
    semaphore, order = FairSemaphore(1), []

    async def hold(tenant):
        async with semaphore.hold(tenant):
            order.append(tenant)
            await asyncio.sleep(0)

    await asyncio.gather(*map(hold, "aaaaabbc"))
    assert "".join(order) == "aabcabaa"
