"""Two groups as if on two hosts: each has its own network and PID namespace, and they meet through Redis."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.backends import Generated
from tests.support.mesh import KVBATON, Process, fresh_prompt
from tests.support.namespaces import OWN_PIDS, UNSHARE, needs_namespaces
from tests.support.tiny import assert_parity

CLIENT = """
import json, sys, time, urllib.request, kvbaton
client = kvbaton.Client()
while len(groups := client.status()["groups"]) < 2:
    time.sleep(0.1)
made = client.generate(json.loads(sys.argv[1]), max_tokens=12, temperature=0, ignore_eos=True, logprobs=True)
metrics = urllib.request.urlopen(f"http://{groups[1]['metrics_address']}/metrics").read().decode()
print(json.dumps([made.choices[0].token_ids, made.choices[0].logprobs, metrics]))
"""


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize(("flag", "transport"), [("auto", "tcp"), ("nixl", "nixl")])
def test_kv_crosses_between_network_namespaces(tiny, tmp_path, flag, transport):
    with ExitStack() as stack:

        def start(command, *arguments, until):
            process = stack.enter_context(Process(*arguments, command=command))
            stack.callback(process.process.kill)  # unshare does not forward SIGTERM
            process.wait_for(until)
            return process

        def network(*unshare):
            holder = start(
                [*unshare, "--net"], "sh", "-c", "ip link set lo up; echo up; exec sleep 600", until="up"
            )
            return holder.process.pid, [
                "nsenter",
                "-t",
                str(holder.process.pid),
                "-U",
                "-n",
                "--preserve-credentials",
            ]

        def ip(inside, *commands):
            subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

        _, hub = network(*UNSHARE)
        ip(hub, "link add hub type bridge", "address add 192.0.2.1/24 dev hub", "link set hub up")
        redis = ["--bind", "192.0.2.1", "--protected-mode", "no", "--save", "", "--dir", tmp_path]
        start([*hub, "redis-server"], *redis, until="Ready to accept")
        mesh_flags = [tiny(), "--redis-url", "redis://192.0.2.1:6379", "--mesh-token", "shared"]
        for number, (role, layout) in enumerate([("prefill", "--tp"), ("decode", "--pp")], 2):
            pid, inside = network(*hub, "unshare")
            ip(hub, f"link add {role} type veth peer name eth0 netns {pid}", f"link set {role} master hub up")
            ip(inside, f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up")
            listen = ["--host", "0.0.0.0", "--advertise-address", f"192.0.2.{number}", "--kv-transport", flag]
            start(
                [*inside, "unshare", *OWN_PIDS, *KVBATON],
                role,
                *mesh_flags,
                layout,
                2,
                *listen,
                until="ready at",
            )
        start([*hub, *KVBATON], "router", *mesh_flags, until="ready at")

        command = [*hub, sys.executable, "-c", CLIENT, json.dumps(prompt := fresh_prompt(100))]
        *made, metrics = json.loads(
            subprocess.run(command, stdout=subprocess.PIPE, timeout=60, check=True).stdout
        )
    assert_parity(tiny(), prompt, Generated(*made))
    assert f'kvbaton_kv_received_bytes_total{{transport="{transport}"}} {100 * 5 * 2 * 16 * 4}.0' in metrics
