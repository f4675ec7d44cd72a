"""The dashboard and the alerts, against a real Prometheus that scrapes a real mesh."""

import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.load import steady_load
from tests.support.mesh import Process, free_port, fresh_prompt, http, wait_until

pytestmark = pytest.mark.slow
DEPLOY = Path(__file__).parents[2] / "deploy"
MONITORING = DEPLOY / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
HEALTHY = {
    'kvbaton_groups{role="decode"}': "1x40",
    'kvbaton_wanted_groups{role="decode"}': "1x40",
    'kvbaton_groups{role="prefill"}': "0x40",
    'kvbaton_wanted_groups{role="prefill"}': "1x40",
    'kvbaton_requests_total{outcome="finished"}': "0+100x40",
    'kvbaton_time_to_first_token_seconds_bucket{le="2"}': "0+95x40",
    'kvbaton_time_to_first_token_seconds_bucket{le="4"}': "0+100x40",
    'kvbaton_time_to_first_token_seconds_bucket{le="+Inf"}': "0+100x40",
    'kvbaton_time_per_token_seconds_bucket{le="0.05"}': "0+95x40",
    'kvbaton_time_per_token_seconds_bucket{le="0.1"}': "0+100x40",
    'kvbaton_time_per_token_seconds_bucket{le="+Inf"}': "0+100x40",
    'kvbaton_http_requests_total{status="429"}': "0+1x40",  # a key at its own limit
    "kvbaton_redis_reachable": "1x40",
    "kvbaton_redis_writable": "1x40",
}
FAULTS = {
    "KvbatonCannotServe": {'kvbaton_groups{role="decode"}': "1x30 0x10"},
    "KvbatonRequestsFail": {'kvbaton_requests_total{outcome="failed"}': "0+2x40"},
    "KvbatonQueueIsFull": {"kvbaton_queue_refusals_total": "0+1x40"},
    "KvbatonFirstTokensAreLate": {'kvbaton_time_to_first_token_seconds_bucket{le="2"}': "0+85x40"},
    "KvbatonStreamsAreSlow": {'kvbaton_time_per_token_seconds_bucket{le="0.05"}': "0+85x40"},
    "KvbatonPoolIsTooSmall": {'kvbaton_wanted_groups{role="decode"}': "2x40"},
    "KvbatonStreamsArePreempted": {"kvbaton_preemptions_total": "0+10x40"},
    "KvbatonTransfersFail": {"kvbaton_kv_transfers_failed_total": "0+1x40"},
    "KvbatonRedisIsAway": {"kvbaton_redis_reachable": "0x40", "kvbaton_redis_writable": "0x40"},
    "KvbatonRedisRefusesWrites": {"kvbaton_redis_writable": "0x40"},
}


def promtool(*arguments):
    done = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_configurations_and_each_alert_fires_only_for_its_own_fault(tmp_path):
    promtool("check", "config", *MONITORING.glob("prometheus-*.yaml"))
    assert FAULTS.keys() == {rule["alert"] for rule in RULES}

    def case(series, alerts):
        firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "39m", "exp_samples": firing}],
        }

    cases = [case(HEALTHY, []), case({}, ["KvbatonCannotServe"])]
    cases += [case(HEALTHY | series, [name]) for name, series in FAULTS.items()]
    (tmp_path / "cases").write_text(
        json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": cases})
    )
    promtool("test", "rules", tmp_path / "cases")


def test_every_query_of_the_dashboard_has_data_and_every_metric_that_is_named_exists(mesh, tmp_path):
    config = (MONITORING / "prometheus-serve.yaml").read_text().replace("127.0.0.1:8000", mesh.http)
    config = config.replace("15s", "1s").replace("alerts.yaml", str(MONITORING / "alerts.yaml"))
    (tmp_path / "config").write_text(config)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={tmp_path}/config", f"--web.listen-address={address}"]

    def values(query):
        form = urlencode({"query": query.replace("$__rate_interval", "1m")})
        found = json.loads(http(f"http://{address}/api/v1/query?{form}")[1])["data"]["result"]
        return [float(each["value"][1]) for each in found if each["value"][1] != "NaN"]

    def request():
        assert mesh.post("completions", {"prompt": fresh_prompt(100), "ignore_eos": True})[0] == 200

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    with Process(*flags, command=["prometheus"], cwd=tmp_path) as prometheus, steady_load(request, 1):
        prometheus.wait_for("ready to receive web requests")
        wait_until(lambda: values("up") == [1] * 4, "four services", 60)
        for query in [target["expr"] for panel in panels for target in panel["targets"]]:
            wait_until(lambda query=query: values(query), query)
        files = [*DEPLOY.rglob("*.yaml"), DEPLOY.parent / "docs/monitoring.md"]
        for name in {name for file in files for name in re.findall(r"kvbaton_\w+", file.read_text())}:
            assert values(f"{name} or {name}_count"), name
