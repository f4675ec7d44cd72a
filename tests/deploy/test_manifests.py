"""Checks the deployment files against their schemas and kvbaton's settings, without a container engine."""

import functools
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import grpc
import kubernetes_validate
import pytest
import typer.main
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.cli.main import app
from kvbaton.common import settings
from tests.support.mesh import http

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KUBERNETES = "1.33"
DEVICES = ["cpu", "cuda", "tpu"]
SETTINGS_CLASSES = {
    "serve": settings.ServeSettings,
    "router": settings.RouterSettings,
    "gateway": settings.GatewaySettings,
    "prefill": settings.WorkerSettings,
    "decode": settings.WorkerSettings,
}


@functools.cache
def kustomize_build(device):
    return list(
        yaml.safe_load_all(subprocess.check_output(["kustomize", "build", DEPLOY / "kubernetes" / device]))
    )


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def pods(objects):
    return [deployment["spec"]["template"]["spec"] for deployment in of_kind(objects, "Deployment").values()]


def kvbaton_containers(pod):
    return [container for container in pod["containers"] if container["image"].startswith("kvbaton:")]


def variables_of(container, objects):
    maps = of_kind(objects, "ConfigMap")
    found = {
        k: v for e in container.get("envFrom", ()) for k, v in maps[e["configMapRef"]["name"]]["data"].items()
    }
    return found | {each["name"]: each.get("value", "secret") for each in container["env"]}


def settings_of(arguments, variables):
    """Parses them as the service would. It must listen on 0.0.0.0, with the credential that this needs."""
    name, *rest = arguments
    flags = typer.main.get_command(app).commands[name].make_context(name, rest).params
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in variables.items():
            patch.setenv(variable, value)
        parsed = SETTINGS_CLASSES[name](**{flag: value for flag, value in flags.items() if value})
    assert (parsed.host, bool(parsed.mesh_token if name in ("prefill", "decode") else parsed.api_key)) == (
        "0.0.0.0",
        True,
    )
    return parsed


@pytest.mark.parametrize("device", DEVICES)
def test_kubernetes_objects_match_their_schemas_and_give_valid_settings(device):
    objects = kustomize_build(device)
    for each in objects:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    models = set()
    for pod in pods(objects):
        assert (pod["securityContext"]["runAsNonRoot"], pod["enableServiceLinks"]) == (True, False)
        for container in kvbaton_containers(pod):
            parsed = settings_of(container["args"], variables_of(container, objects))
            ports = {"http": "port", "grpc": "grpc_port", "metrics": "metrics_port"}
            assert all(getattr(parsed, ports[p["name"]]) == p["containerPort"] for p in container["ports"])
            assert pod["terminationGracePeriodSeconds"] > getattr(parsed, "drain_timeout", 0)
            assert container["image"] == f"kvbaton:{device if container['name'] == 'group' else 'cpu'}"
            models |= {parsed.model} if container["name"] != "gateway" else set()
    assert len(models) == 1
    for name, autoscaler in of_kind(objects, "HorizontalPodAutoscaler").items():
        role = autoscaler["spec"]["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]["role"]
        target = of_kind(objects, "Deployment")[autoscaler["spec"]["scaleTargetRef"]["name"]]
        assert target["spec"]["template"]["spec"]["containers"][0]["args"] == [role], name


def test_a_running_mesh_answers_every_probe(mesh):
    addresses = {"router": mesh.grpc} | {group["role"]: group["address"] for group in mesh.groups()}
    for container in [
        container for pod in pods(kustomize_build("cpu")) for container in kvbaton_containers(pod)
    ]:
        assert {"readinessProbe", "livenessProbe"} <= container.keys()
        for probe in [value for name, value in container.items() if name.endswith("Probe")]:
            if "httpGet" in probe:
                assert http(f"http://{mesh.http}{probe['httpGet']['path']}")[0] == 200
                continue
            with grpc.insecure_channel(addresses[container["args"][0]]) as channel:
                request = HealthCheckRequest(service=probe["grpc"].get("service"))
                assert HealthStub(channel).Check(request).status == HealthCheckResponse.SERVING


def test_kuberay_pods_match_their_schema_and_the_slices_match_the_tp_size():
    job, *others = yaml.safe_load_all((DEPLOY / "kuberay/tpu-slices.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    others += [{"apiVersion": "v1", "kind": "Pod"} | group["template"] for group in (head, workers)]
    for each in others:
        kubernetes_validate.validate(each | {"metadata": {"name": "any"}}, KUBERNETES, strict=True)
    variables = variables_of(head["template"]["spec"]["containers"][0], [])
    parsed = settings_of(shlex.split(job["spec"]["entrypoint"])[1:], variables)
    chips = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["google.com/tpu"]
    assert (parsed.tp, workers["replicas"]) == (chips * workers["numOfHosts"], 2)


def test_compose_matches_its_schema_and_gives_valid_settings():
    file = DEPLOY / "compose.yaml"
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", file]
    subprocess.run(check, check=True)
    text = re.sub(
        r"\$\{\w+(?::-([^}]*)|[^}]*)\}",
        lambda m: "secret" if m[1] is None else m[1] or "''",
        file.read_text(),
    )
    services = yaml.safe_load(text)["services"]
    (job,) = yaml.safe_load((DEPLOY / "monitoring/prometheus-compose.yaml").read_text())["scrape_configs"]
    scraped = {name: found["port"] for found in job["dns_sd_configs"] for name in found["names"]}
    for name, port in scraped.items():
        parsed = settings_of(services[name]["command"], services[name]["environment"])
        assert port == (parsed.port if name == "gateway" else parsed.metrics_port)
    assert scraped.keys() == {name for name, service in services.items() if service["image"] == "kvbaton:cpu"}
    assert all((DEPLOY / path).exists() for path in re.findall(r"\bmonitoring/[\w.-]+", text))


def test_every_variable_image_and_extra_exists():
    text = "".join(file.read_text() for file in DEPLOY.rglob("*") if file.is_file())
    known = {f"KVBATON_{name.upper()}" for kind in SETTINGS_CLASSES.values() for name in kind.model_fields}
    assert set(re.findall(r"KVBATON_\w+", text)) <= known
    assert (
        set(re.findall(r"kvbaton:([a-z]+)", text))
        == set(re.findall(r"FROM base AS (\w+)", text))
        == {*DEVICES}
    )
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(",".join(re.findall(r"/src\[(.*?)\]", text)).split(",")) <= extras.keys()
