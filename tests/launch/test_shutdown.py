"""SIGTERM to `kvbaton serve`, as process managers send it."""

import os
import signal
import time

import openai
import pytest

from kvbaton import Code, KvbatonError
from tests.support.mesh import Mesh, alive, code_of, frozen, http, wait_until

pytestmark = pytest.mark.slow


def start_streams(mesh, tokens):
    """One over HTTP and one over gRPC."""
    options = {"max_tokens": tokens, "ignore_eos": True, "seed": 1}
    chunks = mesh.openai.completions.create(model="tiny", prompt="a", stream=True, extra_body=options)
    streams = iter(chunks), mesh.client.stream("a", **options)
    for stream in streams * 3:
        next(stream)
    return streams


def assert_exits_cleanly(mesh, children):
    assert mesh.process.wait(20) == 0
    wait_until(lambda: not any(map(alive, children)), "the children to end", 5)


@pytest.mark.parametrize("target", ["process group", "every process"])
def test_it_refuses_new_requests_and_finishes_the_streams(tiny, target):
    """systemd signals every process, unless it has KillMode=mixed."""
    with Mesh(tiny(), "--decode-pp", 2 if target == "every process" else 1, "--liveness-timeout", 60) as mesh:
        chunks, events = start_streams(mesh, 600)
        children = mesh.descendants()
        with frozen(mesh.group("decode")["pids"][-1]):
            os.killpg(mesh.process.pid, signal.SIGTERM)
            for pid in children if target == "every process" else ():
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not mesh.client.status()["ready"], "the drain")
            assert code_of(mesh.client.generate, "a") is Code.UNAVAILABLE
            if target == "process group":
                assert (
                    http(f"http://{mesh.http}/health")[0],
                    mesh.post("completions", {"prompt": "a"})[0],
                ) == (503, 503)
        assert (list(chunks)[-1].choices[0].finish_reason, list(events)[-1].finish_reason) == ("length",) * 2
        assert_exits_cleanly(mesh, children)


def test_streams_that_outlast_the_timeout_end_with_an_error(tiny):
    with Mesh(tiny(), "--prefill", 0, "--drain-timeout", 0.3) as mesh:
        (chunks, events), children = start_streams(mesh, 8000), mesh.descendants()
        mesh.process.terminate()
        with pytest.raises(openai.APIError, match="The server is stopping"):
            list(chunks)
        with pytest.raises(KvbatonError, match="The server is stopping"):
            list(events)
        assert_exits_cleanly(mesh, children)


def test_a_second_signal_stops_it_at_once(tiny):
    with Mesh(tiny(), "--prefill", 0) as mesh:
        (chunks, _), children = start_streams(mesh, 8000), mesh.descendants()
        mesh.process.terminate()
        mesh.wait_for("Another signal stops at once")
        time.sleep(0.2)  # two signals that come together count as one
        mesh.process.terminate()
        with pytest.raises(Exception, match=r"Connection error|incomplete chunked read|stopping"):
            list(chunks)
        assert_exits_cleanly(mesh, children)
