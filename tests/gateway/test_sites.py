"""A gateway with no API keys refuses other sites' pages."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from starlette.datastructures import Headers

from kvbaton.common.settings import GatewaySettings
from kvbaton.gateway.sites import Sites

HOSTS, ORIGINS = "--allowed-hosts", "--allowed-origins"
OTHER, PROXY = "https://other.example", "https://llm.example"
INSECURE, LOCAL = {"insecure": True}, "127.0.0.1:8000"


def flag_named(settings, host, origin=None, path="/v1/completions", **others):
    """By the refusal, if there is one."""
    given = {"host": host, "origin": origin} | {name.replace("_", "-"): v for name, v in others.items()}
    headers = Headers({name: value for name, value in given.items() if value is not None})
    error = Sites.of(GatewaySettings.without_env(**settings)).refusal("POST", path, headers)
    return error and error.message.split()[-1].rstrip(".")


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST.:9000", "a.localhost:1", LOCAL, "10.0.0.7", "[::1]:8000", "[::1]"]
)
def test_localhost_and_addresses_work_on_any_port_with_their_own_page(host):
    assert (flag_named({}, host), flag_named({}, host, f"http://{host}")) == (None, None)


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "127.0.0.1.other.example:8000", "notlocalhost"]
)
def test_another_host_name_is_refused_but_for_probes(host):
    assert flag_named({}, host) == HOSTS
    assert flag_named({}, host, f"http://{host}", sec_fetch_site="same-origin", x_kvbaton_page="1") == HOSTS
    assert flag_named({}, host, x_forwarded_host="localhost") == HOSTS
    paths = ["/health", "/metrics", "/metrics/targets", "/status", "/"]
    assert [flag_named({}, host, path=path) for path in paths] == [None, None, HOSTS, HOSTS, HOSTS]


@pytest.mark.parametrize("settings", [{}, INSECURE, {"allowed_hosts": "*"}, {"allowed_origins": PROXY}])
@pytest.mark.parametrize(
    "origin",
    [
        OTHER,
        OTHER.upper(),
        "file://",
        "null",
        "",
        "http://127.0.0.1:3000",
        "http://127.0.0.1",
        f"http://{LOCAL}.other.example",
    ],
)
def test_another_origin_is_refused(settings, origin):
    assert flag_named(settings, LOCAL, origin) == ORIGINS
    assert flag_named(settings, LOCAL, origin, sec_fetch_site="same-site") == ORIGINS


@pytest.mark.parametrize(
    ("settings", "host", "origin", "others", "expected"),
    [
        ({}, None, None, {}, None),
        ({}, "host.docker.internal:8000", None, {}, None),
        ({"allowed_origins": OTHER}, LOCAL, OTHER, {}, None),
        ({"allowed_origins": "*"}, LOCAL, "null", {}, None),
        ({"allowed_origins": "*"}, "other.example", OTHER, {}, HOSTS),
        ({"allowed_hosts": "a,LLM.example:443"}, "llm.example", PROXY, {}, None),
        ({"allowed_hosts": f"{PROXY}/"}, "llm.example:443", PROXY, {}, None),
        ({"allowed_hosts": "*.example"}, "llm.example", None, {}, None),
        ({"allowed_hosts": "llm.example"}, "other.example", None, {}, HOSTS),
        (INSECURE | {"allowed_hosts": "llm.example"}, "other.example", None, {}, HOSTS),
        (INSECURE, "llm.example", PROXY, {}, None),
        (INSECURE, "llm.example", OTHER, {}, ORIGINS),
        (INSECURE, "gateway:8000", PROXY, {"x_forwarded_host": "llm.example, inner"}, None),
        (INSECURE, "gateway:8000", "http://llm.example", {"path": "/page.js"}, None),
        (INSECURE, "gateway:8000", PROXY, {"sec_fetch_site": "same-origin"}, None),
        (INSECURE, "gateway:8000", "http://llm.example", {"x_kvbaton_page": "1"}, None),
    ],
)
def test_the_flags_and_proxies(settings, host, origin, others, expected):
    assert flag_named(settings, host, origin, **others) == expected


@pytest.mark.parametrize(
    "origin", ["chrome-extension://abc", "tauri://localhost", "app://notes.example", "vscode-webview://a"]
)
def test_an_apps_origin_is_accepted_with_a_known_host(origin):
    assert (flag_named({}, LOCAL, origin), flag_named({}, "other.example", origin)) == (None, HOSTS)


def test_a_gateway_with_keys_checks_neither():
    assert Sites.of(GatewaySettings.without_env(api_key="a")) is None


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": OTHER, "Content-Type": "text/plain"}, ORIGINS),
        ({"Origin": "null", "Content-Type": "application/x-www-form-urlencoded"}, ORIGINS),
        ({"Host": "other.example", "Origin": "http://other.example"}, HOSTS),
    ],
)
def test_the_refusal_has_each_apis_shape(mesh, headers, flag):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
    for route, kind in [
        ("chat/completions", {"code": "permission_denied"}),
        ("messages", {"type": "permission_error"}),
    ]:
        with closing(HTTPConnection(mesh.http)) as connection:
            connection.request("POST", f"/v1/{route}", body, headers)
            error = json.load(reply := connection.getresponse())["error"]
        assert (reply.status, flag in error["message"], kind.items() <= error.items()) == (403, True, True)
