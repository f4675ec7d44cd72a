import asyncio
import json
from xml.etree import ElementTree

import pytest

from kvbaton import KvbatonError
from kvbaton.bench.client import CompletionsClient, Timing, open_session
from kvbaton.bench.goodput import LatencyTargets, find_goodput
from kvbaton.bench.trace import read_trace
from kvbaton.bench.workloads import prefixes
from tests.support.mesh import free_port, metric, run

LINES = [
    {"timestamp": 500, "input_length": 1600, "output_length": 40, "hash_ids": [0, 1, 2, 3]},
    {"timestamp": 1500, "input_length": 1600, "output_length": 2, "hash_ids": [0, 1, 4, 5]},
]


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(
        "\n".join(map(json.dumps, LINES)) + "\n\n", "utf-8-sig", newline="\r\n"
    )
    return path


@pytest.mark.parametrize("start", [0.2, 1, 50])
@pytest.mark.parametrize("short_trials_pass", [2.0, 4.0])
async def test_the_search_ends_with_neighbouring_rates_that_full_trials_pass_and_fail(
    start, short_trials_pass
):
    full = []

    async def trial(rate, requests):
        full.extend([rate] * (requests == 200))
        return rate <= (3.0 if requests == 200 else short_trials_pass)

    passed, failed = await find_goodput(trial, start, 200)
    assert passed <= 3.0 < failed == pytest.approx(1.1 * passed)
    assert all(pytest.approx(rate) in full for rate in (passed, failed))


async def test_a_server_that_never_meets_the_targets_has_no_goodput():
    async def trial(rate, requests):
        return False

    assert await find_goodput(trial, 1, 200) == (0, pytest.approx(0.1, rel=0.1))


def test_targets_grow_on_a_slow_machine_and_never_shrink():
    targets = LatencyTargets(2, 0.05)
    assert (targets.scaled_to(500), targets.scaled_to(4000)) == (LatencyTargets(8, 0.2), targets)


@pytest.mark.parametrize(
    ("chunks", "tokens", "met"),
    [([1.9, 2.1], 10, True), ([2.1, 2.2], 10, False), ([1, 1.2, 1.4], 5, False), ([1, 1.3], 100, False)],
)
def test_all_three_targets_count(chunks, tokens, met):
    assert LatencyTargets(2, 0.05).met_by(Timing(0, chunks, tokens, 0)) == met
    assert LatencyTargets(6, 0.15).met_by(Timing(0, [3 * at for at in chunks], tokens, 0)) == met


def test_a_trace_keeps_its_shared_prefixes(trace):
    first, second = read_trace(trace, 10)
    assert [(a.at, len(a.prompt), a.tokens) for a in (first, second)] == [(0, 100, 10), (1, 100, 1)]
    assert first.prompt[:64] == second.prompt[:64]
    assert first.prompt[64:] != second.prompt[64:]
    trace.write_text(json.dumps(LINES[0]) + '\n{"timestamp": 1}')
    with pytest.raises(KvbatonError, match="line 2: input_length"):
        read_trace(trace, 10)
    trace.write_text(json.dumps(LINES[0] | {"timestamp": float("inf")}))
    with pytest.raises(KvbatonError, match="line 1: timestamp"):
        read_trace(trace, 10)


def test_latency_sends_what_its_flags_say(mesh, tmp_path):
    router = mesh.client.status()["routers"][0]["metrics_address"]
    before = metric(router, "kvbaton_generated_tokens_total")
    flags = ["--input-len", 20, "--output-len", 5, "--batch-size", 3, "--n", 2, "--num-iters", 4]
    done = run("bench", "latency", "--url", f"http://{mesh.http}/v1", *flags, "--json", tmp_path / "out.json")
    assert "batch p90, s" in done.stdout
    figures = [each["figure"] for each in json.loads((tmp_path / "out.json").read_text())["results"]]
    assert len([name for name in figures if "draft" not in name]) == 3  # sampled tokens may repeat by chance
    assert metric(router, "kvbaton_generated_tokens_total") - before == 8 + 5 * 3 * 2 * 4


@pytest.mark.slow
def test_every_workload_runs_against_two_servers(mesh, trace):
    urls = [f"http://{mesh.http}", mesh.http]
    flags = [
        "--url",
        urls[0],
        "--url",
        urls[1],
        "--repeats",
        1,
        "--trace",
        trace,
        "--requests",
        2,
        "--rate",
        4000,
    ]
    flags += ["--ttft-target", 600, "--tpot-target", 60]  # so that no trial fails, however busy the host is
    plot_flags = ["--plot", trace.with_name("plot.svg"), "--label", "a <b>"]
    done = run(
        "bench",
        "single",
        "prefill",
        "batch",
        "stall",
        "hand-off",
        "chat",
        "edit",
        "trace",
        "goodput",
        *flags,
        *plot_flags,
        "--json",
        "-",
    )
    results = {result["figure"]: result["median"] for result in json.loads(done.stdout)["results"]}
    assert all(0 <= share <= 100 for share in results.pop("draft tokens accepted, %").values())
    assert results["pool hits, tokens"][urls[0]] == 64
    assert len(results) == 17
    svg = ElementTree.parse(plot_flags[1]).getroot()
    assert {"a <b>", urls[1]} <= {element.text for element in svg}
    assert len(svg.findall("{*}circle")) >= 2
    assert all(list(by_url) == urls for by_url in results.values())
    assert results["prompt tokens cached, %"][urls[0]] == 32


@pytest.mark.slow
def test_turns_resends_each_answer_and_says_where_its_kv_was_found(mesh):
    done = run("bench", "turns", "--url", mesh.http, "--json", "-")
    figures = {result["figure"]: result["median"][mesh.http] for result in json.loads(done.stdout)["results"]}
    hits, resent = figures["pool hits, tokens"] + figures["peer hits, tokens"], 8 * 250 * sum(range(6))
    assert figures["resent tokens cached, %"] == pytest.approx(100 * hits / resent)


def figures_of(workload, mesh):
    async def measure():
        async with open_session() as session:
            return await workload(CompletionsClient(session, mesh.http, None), None)

    return asyncio.run(measure())


@pytest.mark.parametrize("has_tokenize", [True, False])
def test_chat_turns_counts_what_is_cached_of_the_last_turn_s_messages(mesh, monkeypatch, has_tokenize):
    async def no_count(server, messages):
        return None

    monkeypatch.setattr(prefixes, "CONVERSATION", [text[:150] for text in prefixes.CONVERSATION[:2]])
    if not has_tokenize:
        monkeypatch.setattr(CompletionsClient, "history_tokens", no_count)
    # The first message ends after 181 tokens, and its prompt after 191. Eleven blocks are then full.
    cached = figures_of(prefixes.chat_turns, mesh)["history cached, %"]
    assert cached == pytest.approx(100 * 176 / (181 if has_tokenize else 191))


def test_system_prompt_counts_what_is_cached_of_that_alone(mesh, monkeypatch):
    monkeypatch.setattr(prefixes, "SYSTEM_PROMPT", prefixes.SYSTEM_PROMPT[:300])
    assert figures_of(prefixes.system_prompt, mesh)["system prompt cached, %"] == 100


def test_a_missing_server_is_named():
    done = run("bench", "--url", url := f"http://127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert f"No answer from {url}" in done.stderr
