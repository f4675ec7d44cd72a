"""`serve` forks its services from two fork servers, and replaces one that is lost."""

import os
import signal

import psutil
import pytest

from tests.support.mesh import KVBATON, Mesh, command_of, wait_until

pytestmark = pytest.mark.slow


def test_services_have_their_own_names_and_only_groups_hold_torch(tiny):
    with Mesh(tiny(), "--decode-tp", 2, command=KVBATON, env={"KVBATON_ADMIN_KEY": "secret"}) as mesh:
        holds_torch = {
            command_of(pid): any("libtorch" in region.path for region in psutil.Process(pid).memory_maps())
            for pid in mesh.descendants()
        }
        expected = {"prefill": True, "decode": True, "rank": True, "router": False, "gateway": False}
        assert expected.items() <= holds_torch.items()
        assert len(mesh.fork_servers()) == 2  # a group's own has ended, since its ranks never restart

        mesh.client.generate("a", choice=["yes"])  # which starts a sandbox, in a new interpreter
        started = [psutil.Process(pid) for pid in mesh.descendants()]
        sandboxes = [each for each in started if "kvbaton.common.fork_server" in each.cmdline()]
        assert {"KVBATON_ADMIN_KEY" in each.environ() for each in sandboxes} == {False}


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_group_outlives_its_fork_server_and_restarts_from_a_new_one(tiny, signum):
    with Mesh(tiny(), "--prefill", 0) as mesh:
        for pid in mesh.fork_servers():
            os.kill(pid, signum)
        before = mesh.client.generate("a", max_tokens=5, seed=1).choices[0].token_ids
        old = mesh.group("decode")
        os.kill(old["pids"][0], signal.SIGKILL)
        wait_until(lambda: {group["id"] for group in mesh.groups()} - {old["id"]}, "the restart", 60)
        assert mesh.client.generate("a", max_tokens=5, seed=1).choices[0].token_ids == before
        assert [command_of(pid) for pid in mesh.services()].count("decode") == 1
