"""`kvbaton plan`, as a user runs it."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kvbaton import KvbatonError
from kvbaton.cli.main import app
from tests.support.mesh import Mesh, run

SMALL = ["--prompt-tokens", 60, "--output-tokens", 4, "--requests", 10, "--top", 1]
ROWS = "".join(f"2023-11-16 18:15:{second}.5,{40 * second},{second // 4}\n" for second in range(10, 22))


@pytest.mark.slow
def test_an_estimate_says_so_in_a_table_and_as_json_and_is_plotted(shape, tmp_path):
    files = ["--json", tmp_path / "plan.json", "--plot", tmp_path / "plan.svg"]
    targets = ["--ttft-target", 0.5, "--tpot-target", 0.2]
    done = run("plan", shape("8B"), "--gpu", "L4", "--budget", 2, *targets, *SMALL, *files)
    plan = json.loads(files[1].read_text())
    best, other = plan["layouts"]
    assert (done.returncode, plan["costs"]["source"], "ESTIMATE" in done.stdout) == (0, "estimate", True)
    assert best["goodput"] >= other["goodput"] > 0
    assert best["tpot"]["p50"] > 15e9 / 300e9 / best["pools"]["decode"]["tp"]
    assert done.stdout.split("\n")[-2].strip() == best["command"]
    assert best["command"].endswith("--tpot-target 0.2")
    assert "requests missed" in done.stderr
    assert {best["layout"], other["layout"]} <= {each.text for each in ElementTree.parse(files[3]).getroot()}


@pytest.mark.slow
def test_a_resaved_trace_plans_like_a_clean_one(shape, tmp_path):
    def plan(text):
        (path := tmp_path / "trace.csv").write_text(text, "utf-8")
        flags = ["--gpu", "h100", "--layout", "0+1", "--requests", 12, "--ttft-target", 0.1, "--json", "-"]
        return json.loads(run("plan", shape("8B"), "--trace", path, *flags).stdout)

    clean = plan("TIMESTAMP,ContextTokens,GeneratedTokens\n" + ROWS)
    assert (clean["workload"]["rate"], clean["workload"]["prompt_tokens"]) == (1, 620)
    assert plan("\ufeff\nTimestamp;contexttokens;GENERATEDTOKENS\n\n" + ROWS.replace(",", ";")) == clean


@pytest.mark.slow
@pytest.mark.timeout(700)
def test_the_command_of_a_measured_plan_serves_and_its_mesh_can_be_measured(tiny):
    common = [*SMALL, "--max-sequences", 4, "--ttft-target", 0.05]  # a short target makes short trials
    done = run("plan", tiny(), *common, "--kv-blocks", 256, "--json", "-", timeout=300)
    plan = json.loads(done.stdout)
    assert (plan["costs"]["source"], len(plan["layouts"])) == ("host", min(plan["budget"], 2))
    with Mesh(*shlex.split(plan["layouts"][0]["command"])[2:]) as mesh:
        assert plan["layouts"][0]["layout"] == f"{len(mesh.groups('prefill'))}+{len(mesh.groups('decode'))}"
        flags = ["--url", mesh.http, "--layout", "0+1", *common]
        assert "measured on the running mesh" in run("plan", tiny(), *flags, timeout=300).stdout
        assert "another shape" in run("plan", tiny("qwen3"), *flags).stderr


@pytest.mark.slow
def test_targets_that_nothing_meets_are_reported_with_what_to_change(shape):
    done = run("plan", shape("8B"), "--gpu", "l4", "--tpot-target", 0.001, *SMALL)
    assert (done.returncode, "Raise --ttft-target" in done.stdout) == (1, True)
    assert "kvbaton serve" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--gpu", "h101"], "--gpu 'h101' is not known"),
        (["--gpu-memory", "80"], "or all of --gpu-memory"),
        (["--gpu", "h100", "--url", "127.0.0.1:1"], "Give one of the two"),
        (["--trace", "a.csv", "--prompt-tokens", "9"], "its own lengths"),
        (["--prompt-tokens", "200000"], "exceeds the context"),
        (["--gpu", "h100", "--layout", "8+8"], "Raise --budget"),
        (["--gpu", "h100", "--layout", "0+1tp64", "--budget", "64"], "tp64: TP=64 .* 32 heads"),
        (["--json", "/no/such/folder/plan.json"], "cannot be written"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(shape, flags, problem):
    with pytest.raises(KvbatonError, match=problem):
        CliRunner().invoke(app, ["plan", shape("8B"), *flags], catch_exceptions=False)
