"""Real kvbaton processes for tests."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvbaton

KVBATON = [sys.executable, "-m", "kvbaton"]
EXACT = {"temperature": 0, "ignore_eos": True, "logprobs": True}


def wait_until(condition, what, seconds=30.0):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return result


def code_of(call, *arguments, **options):
    with pytest.raises(kvbaton.KvbatonError) as caught:
        call(*arguments, **options)
    return caught.value.code


def free_port():
    """A port that stays free until the test listens on it."""
    return next(_free_ports)


def _reserved_ports(size=200):
    """They are below the ports that the kernel hands out. A lock keeps other test processes from them."""
    with socket.socket(socket.AF_UNIX) as lock:
        for first in range(21000, 32000, size):
            with suppress(OSError):
                lock.bind(f"\0kvbaton-test-ports-{first}")
                break
        for port in cycle(range(first, first + size)):
            with suppress(OSError):
                socket.create_server(("127.0.0.1", port)).close()
                yield port


_free_ports = _reserved_ports()


prompt_generator = random.Random(0)


def fresh_prompt(tokens):
    """A random prompt, which is in no prefix cache."""
    return prompt_generator.choices(range(256), k=tokens)


def run(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*KVBATON, *map(str, arguments)], check=False, **options)


def http(url, body=None, key=None):
    """The status and the body, also of an error."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def chunks_of(mesh, route, body):
    status, text = http(f"http://{mesh.http}/v1/{route}", body | {"stream": True})
    *data, done = (event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n"))
    assert (status, done) == (200, "[DONE]")
    return [json.loads(event) for event in data]


def events_of(mesh, route, body):
    """Of a stream in which each event has its type as its name."""
    status, text = http(f"http://{mesh.http}/v1/{route}", body | {"stream": True})
    events = [(name, json.loads(data)) for name, data in re.findall("event: (.*)\ndata: (.*)\n\n", text)]
    assert (status, all(name == event["type"] for name, event in events)) == (200, True)
    return [event for _, event in events]


def metric(address, name, **labels):
    samples = [
        s
        for family in text_string_to_metric_families(http(f"http://{address}/metrics")[1])
        for s in family.samples
    ]
    assert any(s.name == name for s in samples) or labels, f"{address} has no {name}"
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def command_of(pid):
    """The last word of its command line, such as "gateway"; empty once it has exited."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(psutil.Process(pid).cmdline()).strip().rpartition(" ")[2]
    return ""


def services_of(pid):
    """Its running children, without the fork servers. One of those that was killed has no command."""
    children = (child.pid for child in psutil.Process(pid).children())
    return [child for child in children if command_of(child) not in ("fork-server", "")]


def weight_files_of(pid):
    """The inodes of the files of packed weights that it has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "kvbaton-weights" in line}


@contextmanager
def frozen(*pids):
    """Yields a function that thaws them early."""

    def send(number):
        for pid in filter(alive, pids):
            os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield lambda: send(signal.SIGCONT)
    finally:
        send(signal.SIGCONT)


class Process:
    stop_signal = signal.SIGTERM

    def __init__(self, *arguments, command=None, env=None, cwd=None):
        """With no `command` it is kvbaton. Most tests fork it; a benchmark starts it as users do."""
        self._log = tempfile.NamedTemporaryFile(prefix="test-log-")  # noqa: SIM115
        arguments, env = list(map(str, arguments)), os.environ | (env or {})
        if command or cwd or "PYTEST_CURRENT_TEST" not in env:
            output = {"stdout": self._log, "stderr": subprocess.STDOUT}
            self.process = subprocess.Popen(
                [*(command or KVBATON), *arguments], env=env, cwd=cwd, start_new_session=True, **output
            )
        else:
            from tests.support.forks import fork_kvbaton  # only here, so that benchmarks run on any release

            self.process = fork_kvbaton(arguments, env, self._log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.output)
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern, seconds=120):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return wait_until(found, pattern, seconds)

    def stop(self):
        self.process.send_signal(self.stop_signal)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


class MeshStatus:
    """What a running mesh reports about itself through `self.client`."""

    def groups(self, role=None):
        return [group for group in self.client.status()["groups"] if role in (None, group["role"])]

    def group(self, role):
        (group,) = self.groups(role)
        return group

    def total(self, role, name, **labels):
        return sum(metric(group["metrics_address"], name, **labels) for group in self.groups(role))

    def computed(self, role):
        """The tokens that the pool has run through the model, without rejected drafts."""
        totals = (
            self.total(role, f"kvbaton_{name}_tokens_total") for name in ("computed", "drafted", "accepted")
        )
        return next(totals) - next(totals) + next(totals)

    def received(self, **labels):
        return self.total("decode", "kvbaton_kv_received_bytes_total", **labels)

    def assert_clean(self, seconds=5):
        def clean():
            status = self.client.status()
            busy = [g["kv_blocks_in_use"] + g["running"] + g["waiting"] for g in status["groups"]]
            busy += [router["running"] for router in status["routers"]]
            return not any(busy) and not self.total(None, "kvbaton_worker_jobs")

        wait_until(clean, "a clean mesh", seconds)


class Mesh(Process, MeshStatus):
    """Starts `kvbaton serve`, and waits until it is ready."""

    stop_signal = signal.SIGINT  # SIGTERM would first finish its streams

    def __init__(self, model, *flags, client=None, start_timeout=120, **options):
        self.model = model
        ports = ["--port", 0, "--grpc-port", 0]
        super().__init__("serve", model, *ports, "--served-model-name", "tiny", *flags, **options)
        try:
            self.http, self.grpc = self.wait_for(
                r"(?s)API +http://(\S+)/v1\s+gRPC +(\S+).*Ctrl-C", start_timeout
            ).groups()
        except BaseException:
            self.stop()
            raise
        self._keys = client or {}
        self.client = kvbaton.Client(self.grpc, **self._keys)
        self.openai = openai.OpenAI(base_url=f"http://{self.http}/v1", api_key="none", max_retries=0)

    def __exit__(self, *error):
        self.client.close()
        self.openai.close()
        output = self.output
        super().__exit__()
        assert "Traceback" not in output

    @property
    def redis_url(self):
        return re.search(r"unix://\S+", self.output)[0]

    def post(self, route, body):
        status, text = http(f"http://{self.http}/v1/{route}", body)
        return status, json.loads(text)

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def services(self):
        """The pids of the services that `serve` itself has started."""
        return set(services_of(self.process.pid))

    def fork_servers(self):
        return [pid for pid in self.descendants() if command_of(pid) == "fork-server"]

    def routers(self):
        """The live routers, beginning with the one that the client uses."""
        return [router for router in self.client.status()["routers"] if alive(router["pid"])]

    def router_total(self, name, **labels):
        return sum(metric(router["metrics_address"], name, **labels) for router in self.routers())

    def wait_until_whole(self, groups, routers=1):
        """Waits until every router sees every group."""

        def whole(router):
            with kvbaton.Client(router["address"], **self._keys) as client:
                found = client.status()
            ready = [g for g in found["groups"] if g["state"] == "ready" and alive(g["pids"][0])]
            return len(ready) == groups and sum(alive(r["pid"]) for r in found["routers"]) == routers

        def restored():
            with suppress(kvbaton.KvbatonError):
                return all(map(whole, self.routers()))

        wait_until(restored, "the mesh to be whole", 90)
