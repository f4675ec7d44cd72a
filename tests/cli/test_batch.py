import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support.mesh import Process, free_port, frozen, run, wait_until

pytestmark = pytest.mark.slow


def request(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": str(custom_id), "max_tokens": 40, "seed": 1, "ignore_eos": True}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def results_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_each_line_gets_a_result_or_an_error(mesh, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
    lines = [request("text"), request("chat", "/v1/chat/completions", **chat), "", "{", request("text")]
    lines += [request("route", "/v1/embeddings"), request("refused", prompt="a", n=0), "[]"]
    (given := tmp_path / "in.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    done = run("batch", given, "-o", out := tmp_path / "out.jsonl", "--url", f"http://{mesh.http}/v1")
    assert (done.returncode, "7/7" in done.stderr, "2 succeeded and 5 failed" in done.stderr) == (
        1,
        True,
        True,
    )
    good = {r["custom_id"]: r["response"] for r in results_in(out) if not r["error"]}
    assert (
        good["text"]["body"]["choices"]
        == mesh.post("completions", json.loads(lines[0])["body"])[1]["choices"]
    )
    assert mesh.client.get_request(good["chat"]["request_id"])["sampling"]["priority"] == 1000
    errors = " ".join(sorted(r["error"]["message"] for r in results_in(out) if r["error"]))
    for part in (
        "Line 4: It is not valid JSON",
        "Line 1 has the same",
        "/v1/embeddings",
        "Line 8",
        "n must be",
    ):
        assert part in errors

    before = given.read_bytes()
    assert "is not a result" in run("batch", given, "-o", given, "--url", mesh.http).stderr
    assert given.read_bytes() == before


def test_a_run_goes_on_after_a_kill_and_after_the_server_was_away(mesh, tmp_path):
    (given := tmp_path / "in.jsonl").write_text("\n".join(request(f"r{i}") for i in range(30)))
    arguments = ["batch", given, "-o", out := tmp_path / "out.jsonl"]
    with Process(*arguments, "--url", mesh.http, "--concurrency", 1) as first:
        wait_until(lambda: out.exists() and out.read_text().count("\n") >= 2, "results")
        with frozen(first.process.pid):
            assert "Another `kvbaton batch`" in run(*arguments, "--url", mesh.http).stderr
            first.process.kill()
    kept = out.read_text()
    out.write_text(kept + kept[:40])  # as if the kill had come in the middle of a write
    away = run(*arguments, "--url", f"127.0.0.1:{free_port()}", "--retry-timeout", 0)
    assert (away.returncode, "No answer from" in away.stderr, out.read_text()) == (1, True, kept)
    assert "30 succeeded" in run(*arguments, "--url", mesh.http).stderr
    assert out.read_text().startswith(kept)
    assert sorted(r["custom_id"] for r in results_in(out)) == sorted(f"r{i}" for i in range(30))


@pytest.fixture
def server():
    """It fails the prompts in `failing`, and answers those in `held` only when the test is over."""
    state, is_over = SimpleNamespace(seen=[], failing=set(), held=set()), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
            state.seen.append(prompt)
            if prompt in state.held:
                is_over.wait()
                return
            self.send_response(500 if prompt in state.failing else 200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(b"{}")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever).start()
        state.url = f"127.0.0.1:{http.server_port}"
        yield state
        is_over.set()
        http.shutdown()


def test_a_rerun_tries_the_failed_lines_again_also_across_a_kill(server, tmp_path):
    def outcomes():
        return sorted((r["custom_id"], not r["error"]) for r in results_in(out))

    lines = [*map(request, "abcd"), request("e", "/v1/misspelt")]
    (given := tmp_path / "in.jsonl").write_text("\n".join(lines))
    (out := tmp_path / "out.jsonl").touch(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(out)
    arguments = ["batch", given, "-o", link, "--url", server.url, "--concurrency", 1]
    server.failing = set("bcd")
    for _ in range(2):
        done = run(*arguments)
        assert (done.returncode, "1 succeeded and 4 failed" in done.stderr) == (1, True)
        assert outcomes() == [(id, id == "a") for id in "abcde"]
    assert server.seen == list("abcdbcd")

    server.seen, server.failing, server.held = [], set(), {"c"}
    with Process(*arguments) as killed:
        wait_until(lambda: "c" in server.seen, "the held request")
        assert "Another `kvbaton batch`" in run(*arguments).stderr
        killed.process.kill()
    assert outcomes() == [("a", True), ("b", True)]

    server.held = set()
    assert run(*arguments).returncode == 1
    given.write_text(given.read_text().replace("misspelt", "completions"))
    assert (run(*arguments).returncode, server.seen) == (0, list("bccde"))
    assert outcomes() == [(id, True) for id in "abcde"]
    assert (out.stat().st_mode & 0o777, sorted(tmp_path.iterdir())) == (0o600, [given, link, out])
