"""Redis may stop, freeze or come back empty."""

import signal

import pytest
import redis

from tests.support.faults import LONG, SIGNALS, assert_undisturbed, signalled, start_stream
from tests.support.mesh import free_port, fresh_prompt, frozen, http, wait_until

pytestmark = pytest.mark.slow


def redis_pid(mesh):
    with redis.from_url(mesh.redis_url) as store:
        return store.info()["process_id"]


@pytest.mark.parametrize("number", SIGNALS)
def test_streams_go_on_and_new_requests_are_served(spare, number):
    members = {group["id"] for group in spare.groups()}
    stream, events = start_stream(spare.client, prompt := fresh_prompt(60), **LONG)
    with signalled(redis_pid(spare), number):
        for _ in range(5):
            assert spare.post("completions", {"prompt": fresh_prompt(50)})[0] == 200
        events += stream
        assert http(f"http://{spare.http}/health")[0] == 200
        if number == signal.SIGSTOP:  # a killed one is back too soon
            wait_until(lambda: spare.client.status()["problems"] == ["Redis is unreachable."], "a problem")
            wait_until(lambda: spare.client.status()["events"][-1]["id"] == "redis", "an event")
    assert_undisturbed(spare, prompt, LONG, events)
    wait_until(lambda: spare.client.status()["redis"] == "connected", "Redis")
    assert {group["id"] for group in spare.groups()} == members
    assert spare.client.get_request(events[0].request_id)["state"] == "finished"


def test_registrations_and_live_requests_are_written_back(spare):
    with redis.Redis.from_url(spare.redis_url) as store:
        # So that the request does not change.
        with frozen(*(group["pids"][0] for group in spare.groups("prefill"))):
            first = next(stream := spare.client.stream(fresh_prompt(60), max_tokens=2))
            store.flushall()
            fields = {b"epoch", b"writer", b"request", b"progress"}
            wait_until(
                lambda: set(store.hkeys(f"kvbaton:v1:request:{first.request_id}")) == fields, "the request"
            )
        assert list(stream)[-1].usage
        wait_until(
            lambda: (store.scard("kvbaton:v1:groups"), store.scard("kvbaton:v1:routers")) == (4, 2),
            "the services",
        )
        assert all(store.ttl(key) != -1 for key in store.scan_iter())


@pytest.mark.parametrize("fault", ["full", "demoted"])
def test_a_redis_that_refuses_writes_is_reported_once_and_written_again_afterwards(spare, fault):
    commands = {
        "full": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 512mb"),
        "demoted": (f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE"),
    }[fault]
    with redis.Redis.from_url(spare.redis_url) as store:
        earlier = len(spare.output)
        store.execute_command(commands[0])
        try:
            ids = [spare.client.generate("a", max_tokens=3).request_id for _ in range(5)]
            wait_until(lambda: not spare.router_total("kvbaton_redis_writable"), "both routers to notice")
            assert spare.client.status()["problems"] == ["Redis refuses writes."]
        finally:
            store.execute_command(commands[1])
        wait_until(lambda: all(store.exists(f"kvbaton:v1:request:{id}") for id in ids), "the requests")
    log = spare.output[earlier:]
    assert log.count("Redis refuses writes") <= 6  # once for each group and router
    assert "reachable" not in log
