"""Single services of several meshes on one Redis, and the rollouts that must work beside that."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from kvbaton import Client, KvbatonError
from tests.support.mesh import EXACT, Process, fresh_prompt, http, wait_until
from tests.support.scaling import generating_model

pytestmark = pytest.mark.slow


@pytest.fixture
def start(redis_url):
    """start(command, ...) runs a service on the Redis. Returns it, with its `address`."""

    def run(command, *flags):
        port = ["--port", 0] if command == "gateway" else ["--grpc-port", 0]
        blocks = ["--kv-blocks", 64] * (command == "decode")
        service = stack.enter_context(Process(command, *flags, *port, *blocks, "--redis-url", redis_url))
        service.address = service.wait_for(r"ready at (\S+)")[1]
        return service

    with ExitStack() as stack:
        yield run


def models_of(client, models):
    def ask(prompt):
        return client.generate(prompt, max_tokens=20, **EXACT).choices[0]

    prompts = [fresh_prompt(20) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        return {generating_model(*pair, models) for pair in zip(prompts, pool.map(ask, prompts), strict=True)}


def wait_for_groups(client, *groups):
    def has_them():
        with suppress(KvbatonError):
            return {g["address"] for g in client.status()["groups"]} == {group.address for group in groups}

    wait_until(has_them, "the router to have these groups alone")


def test_unnamed_meshes_keep_to_their_own_weights_and_still_roll(start, tiny):
    a, b, newer = models = [tiny(), tiny(seed=1), tiny(seed=2)]
    group_a, group_b = start("decode", a), start("decode", b)
    router_a = start("router", a, "--served-model-name", "a", "--api-key", "key-a")
    with Client(router_a.address, api_key="key-a") as ours:
        wait_for_groups(ours, group_a, group_b)  # nothing says yet whether b is a rollout
        assert models_of(ours, models) == {a}

        router_b = start("router", b, "--served-model-name", "b", "--api-key", "key-b")
        with Client(router_b.address, api_key="key-b") as theirs:
            for client, group, model in ((ours, group_a, a), (theirs, group_b, b)):
                wait_for_groups(client, group)
                assert (models_of(client, models), client.status()["problems"]) == ({model}, [])
                assert len(client.status()["routers"]) == 1
        gateway = start("gateway", "--api-key", "key-b")
        wait_until(lambda: http(f"http://{gateway.address}/health")[0] == 200, "the gateway's router")
        assert '"id":"b"' in http(f"http://{gateway.address}/v1/models", key="key-b")[1]

        router_b.stop()
        new_group = start("decode", newer)
        wait_for_groups(ours, group_a, new_group)
        assert "different weights" in " ".join(ours.status()["problems"])
        group_a.stop()
        wait_for_groups(ours, new_group)
        assert (models_of(ours, models), ours.status()["problems"]) == ({newer}, [])


@pytest.mark.parametrize("flag", ["--mesh-name", "--mesh-token"])
def test_a_name_or_a_token_parts_meshes_that_are_otherwise_alike(start, tiny, flag):
    groups = [start("decode", tiny(), flag, name) for name in "ab"]
    for name, group in zip("ab", groups, strict=True):
        with Client(start("router", tiny(), flag, name).address) as client:
            wait_for_groups(client, group)
            assert (len(client.status()["routers"]), models_of(client, [tiny()])) == (1, {tiny()})
