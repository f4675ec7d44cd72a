"""What the log, the reply and the status say when a real process is lost in the middle of an answer."""

import json
import os
import signal

import pytest
import redis

from kvbaton import Client
from tests.support.faults import busy_group, signalled
from tests.support.mesh import fresh_prompt, run, wait_until
from tests.support.request_log import line_of, posted

pytestmark = pytest.mark.slow
STREAM = {"max_tokens": 2000, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


def begun(connection):
    response = connection.getresponse()
    for _ in range(20):
        response.readline()
    return response


def timings_of(response):
    return json.loads(response.read().decode().split("data: ")[-2])["timings"]


def events_at(router):
    with Client(router["address"]) as client:
        return [(event["kind"], event["id"]) for event in client.status()["events"]]


def test_a_slow_answer_s_line_names_the_frozen_group_and_the_time_that_it_cost(spare):
    with posted(spare, STREAM | {"prompt": fresh_prompt(50)}) as (id, connection):
        response, victim = begun(connection), busy_group(spare, "decode")
        with signalled(victim["pids"][0], signal.SIGSTOP):
            timings = timings_of(response)
            status = run("status", "--address", spare.grpc).stdout
    line = line_of(spare, id)
    assert (line["outcome"], line["lost"], line["recoveries"]) == ("finished", victim["id"], 1)
    assert line["failover_ms"] == pytest.approx(timings["failover_ms"], abs=1)
    assert timings["failover_ms"] > 2500  # --liveness-timeout had to pass
    assert all(f"{victim['id']} was lost: it fell silent." in text for text in (spare.output, status))
    assert ("is degraded" in status, "Only 1 of 2 decode groups is ready." in status) == (True, True)


def test_a_killed_router_leaves_the_status_before_redis_and_its_successor_has_the_events(spare):
    def running():
        return {router["id"]: router["running"] for router in spare.client.status()["routers"]}

    os.kill((group := spare.groups("prefill")[0])["pids"][0], signal.SIGKILL)
    spare.wait_until_whole(4, 2)
    with posted(spare, STREAM | {"prompt": fresh_prompt(50)}) as (id, connection):
        response = begun(connection)
        victim = wait_until(lambda: next((r for r in spare.routers() if r["running"]), None), "its router")
        os.kill(victim["pid"], signal.SIGKILL)
        wait_until(lambda: victim["id"] not in running(), "the router to leave the status")
        with redis.Redis.from_url(spare.redis_url) as store:
            assert store.exists(f"kvbaton:v1:router:{victim['id']}")
        timings = timings_of(response)
    line = line_of(spare, id)
    assert (line["lost"], line["recoveries"], line["completion_tokens"]) == (victim["id"], 1, 2000)
    assert min(timings.values()) > 0
    assert {name: line[name] for name in timings} == pytest.approx(timings, abs=1)
    spare.wait_until_whole(4, 2)
    expected = {("loss", group["id"]), ("loss", victim["id"])}
    wait_until(lambda: all(expected <= set(events_at(r)) for r in spare.routers()), "both routers' events")
