import asyncio
import json
import os
import ssl
import stat
import subprocess
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import anthropic
import grpc
import pytest
import redis

from kvbaton import AsyncClient, Client, Code
from kvbaton.common.local_admin import fetch_admin_key, offer_admin_key
from kvbaton.kvtransfer.segment import SharedSegment
from kvbaton.protos.v1.router_pb2 import DrainRequest
from kvbaton.protos.v1.router_pb2_grpc import AdminStub
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub
from kvbaton.protos.v1.worker_pb2_grpc import PrefillStub
from tests.support.mesh import EXACT, Mesh, Process, code_of, free_port, fresh_prompt, http, run
from tests.support.tiny import assert_parity

KEYS = ["first-api-key", "second-api-key", "the-admin-key"]


@pytest.fixture(scope="module")
def mesh_with_keys(tiny):
    flags = ["--api-key", KEYS[0], "--api-key", KEYS[1], "--admin-key", KEYS[2], "--log-level", "debug"]
    with Mesh(tiny(), *flags, client={"api_key": KEYS[0]}) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two self-signed certificates. Each is also its own certificate authority."""
    folder = tmp_path_factory.mktemp("tls")
    for name in ("mesh", "untrusted"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
        command += f"-keyout {name}.key -out {name}.pem -addext subjectAltName=DNS:kvbaton,DNS:localhost"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "wrong", KEYS[2], "cl\xe9"])
def test_http_and_grpc_require_a_key_but_health_does_not(mesh_with_keys, key):
    for route, body in [("v1/completions", {"prompt": "a"}), ("v1/models", None), ("status", None)]:
        status, text = http(f"http://{mesh_with_keys.http}/{route}", body, key)
        assert (status, "invalid_api_key" in text) == (401, True)
        assert http(f"http://{mesh_with_keys.http}/{route}", body, KEYS[1])[0] == 200
    assert http(f"http://{mesh_with_keys.http}/health", None, key)[0] == 200
    with Client(mesh_with_keys.grpc, api_key=key and key.encode("ascii", "ignore").decode()) as client:
        assert {code_of(client.generate, "a"), code_of(client.status)} == {Code.UNAUTHENTICATED}
        assert client.ready()


@pytest.mark.slow
def test_a_command_sends_the_first_of_a_list_of_keys(mesh_with_keys):
    workload = ["latency", "--batch-size", 1, "--output-len", 2, "--num-iters", 1]
    done = run("bench", *workload, "--url", mesh_with_keys.http, "--api-key", f"{KEYS[0]},another")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_request_belongs_to_the_key_that_made_it(mesh_with_keys):
    done = mesh_with_keys.client.generate("mine", max_tokens=3, request_id="same")
    with Client(mesh_with_keys.grpc, api_key=KEYS[1]) as other:
        codes = {
            code_of(other.get_request, "same"),
            code_of(other.cancel, "same"),
            code_of(list, other.resume("same")),
        }
        assert codes == {Code.NOT_FOUND}
        other.generate("theirs", max_tokens=3, request_id="same")
    assert mesh_with_keys.client.get_request("same")["choices"][0]["token_ids"] == done.choices[0].token_ids


@pytest.mark.slow
def test_a_key_cannot_find_anothers_prompt_in_the_cache(mesh_with_keys):
    def cached_tokens(key, pin):
        chat = [
            {"role": "user", "content": f"My bank is in Oslo and its PIN is {pin}. Keep that to yourself."}
        ]
        reply = http(
            f"http://{mesh_with_keys.http}/v1/chat/completions", {"messages": chat, "max_tokens": 2}, key
        )
        return json.loads(reply[1])["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens(KEYS[0], 4821) == 0
    assert [cached_tokens(KEYS[1], pin) for pin in (1111, 4821, 2222)] == [0, 32, 32]
    assert cached_tokens(KEYS[0], 4821) == 64


@pytest.mark.slow
def test_with_no_keys_a_local_process_can_neither_pull_kv_nor_drain_a_group(mesh):
    group = mesh.group("prefill")
    with grpc.insecure_channel(group["address"]) as channel:
        for method in (
            PrefillStub(channel).Attach,
            PrefillStub(channel).Follow,
            KvTransferStub(channel).Pull,
        ):
            assert method(iter([])).code() is grpc.StatusCode.UNAUTHENTICATED
    with grpc.insecure_channel(mesh.grpc) as channel, pytest.raises(grpc.RpcError) as caught:
        AdminStub(channel).Drain(DrainRequest(group_id=group["id"]))
    assert (caught.value.code(), "--admin-key" in caught.value.details()) == (
        grpc.StatusCode.PERMISSION_DENIED,
        True,
    )
    assert mesh.group("prefill")["state"] == "ready"


@pytest.mark.slow
async def test_with_no_keys_admin_is_open_to_the_owners_clients_and_commands(mesh):
    address = mesh.grpc.replace("127.0.0.1", "localhost")
    async with AsyncClient(address, api_key="none") as client:
        assert (await client.scale())["done"]
    assert "No group has the id" in run("drain", "nobody", "--address", address).stderr


@pytest.mark.parametrize(("host", "dialled"), [("127.0.0.1", "localhost"), ("0.0.0.0", "127.0.0.2")])
async def test_the_admin_key_goes_only_to_its_user_for_its_address(host, dialled, monkeypatch):
    async def fetched(address):
        return await asyncio.to_thread(fetch_admin_key, address)

    async with offer_admin_key("secret", host, port := free_port()):
        assert await fetched(f"{dialled}:{port}") == "secret"
        assert [await fetched(each) for each in (f"192.0.2.1:{port}", f"{dialled}:{free_port()}")] == [
            None
        ] * 2
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)  # the router's user is now another
        assert await fetched(f"{dialled}:{port}") is None


@pytest.mark.slow
def test_admin_and_the_groups_do_not_accept_an_api_key(mesh_with_keys):
    assert code_of(mesh_with_keys.client.drain, "nobody") is Code.UNAUTHENTICATED
    assert (
        "No group has the id"
        in run("drain", "nobody", "--address", mesh_with_keys.grpc, "--admin-key", KEYS[2]).stderr
    )
    with grpc.insecure_channel(mesh_with_keys.group("prefill")["address"]) as channel:
        for method in (
            PrefillStub(channel).Attach,
            PrefillStub(channel).Follow,
            KvTransferStub(channel).Pull,
        ):
            call = method(iter([]), metadata=[("authorization", f"Bearer {KEYS[0]}")])
            assert call.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.slow
def test_logs_hold_no_prompt_and_neither_they_nor_redis_hold_a_key(mesh_with_keys):
    secret = "a prompt in confidence, long enough to be handed off"
    for fields in ({}, {"top_p": 7}, {"stop": 5}):
        http(f"http://{mesh_with_keys.http}/v1/completions", {"prompt": secret} | fields, KEYS[0])
    assert mesh_with_keys.received()
    with redis.Redis.from_url(mesh_with_keys.redis_url) as store:
        names = list(store.scan_iter())
        stored = b"".join(names) + b"".join(
            b"".join(store.hvals(n)) for n in names if store.type(n) == b"hash"
        )
    lines = b"".join(Path(f"/proc/{pid}/cmdline").read_bytes() for pid in mesh_with_keys.descendants())
    assert not any(key in mesh_with_keys.output or key.encode() in stored + lines for key in KEYS)
    assert "confidence" not in mesh_with_keys.output
    assert stat.S_IMODE(os.stat(mesh_with_keys.redis_url.removeprefix("unix://")).st_mode) == 0o600


def test_only_the_owner_can_open_shared_memory():
    segment = SharedSegment(1)
    assert stat.S_IMODE(os.fstat(segment.description.descriptor).st_mode) == 0o600
    segment.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "flag"), [("router", "--api-key"), ("decode", "--mesh-token"), ("gateway", "--api-key")]
)
def test_no_service_listens_beyond_loopback_without_credentials(tiny, service, flag):
    done = run(service, *[tiny()] * (service != "gateway"), "--host", "192.0.2.1")
    assert (done.returncode, f"Set {flag}" in done.stderr) == (1, True)
    assert "Cannot listen" in run("gateway", "--host", "192.0.2.1", "--insecure").stderr


def test_a_malformed_redis_url_is_not_quoted():
    done = run("gateway", "--port", 0, "--redis-url", "redis://:pass/word@127.0.0.1:1")
    assert ("malformed" in done.stderr, "pass" in done.stderr.replace("password", "")) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ca", "flags", "name"),
    [
        ("mesh", [], "127.0.0.1"),
        ("mesh", ["--tls-server-name", "other"], "other"),
        ("untrusted", ["--tls-server-name", "kvbaton"], "kvbaton"),
    ],
)
def test_serve_refuses_a_certificate_that_its_services_would_refuse(tiny, certificates, ca, flags, name):
    files = ["--tls-ca", f"{ca}.pem", "--tls-cert", "mesh.pem", "--tls-key", "mesh.key"]
    done = run("serve", tiny(), "--port", 0, "--grpc-port", 0, *files, *flags, cwd=certificates)
    assert (done.returncode, "loading" in done.stdout + done.stderr) == (1, False)
    assert f"would refuse --tls-cert as {name}." in done.stderr


@pytest.mark.slow
def test_mutual_tls_everywhere_and_a_redis_with_a_password_and_tls(tiny, certificates, tmp_path):
    cert, key, port = certificates / "mesh.pem", certificates / "mesh.key", free_port()
    tls = {"tls_ca": cert, "tls_cert": cert, "tls_key": key, "tls_server_name": "kvbaton"}
    flags = [word for name, value in tls.items() for word in (f"--{name.replace('_', '-')}", value)]
    server = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    server += f" --requirepass p@ss --dir {tmp_path}"
    url = f"rediss://:p%40ss@localhost:{port}?ssl_ca_certs={cert}"
    with Process(
        *server.split(), "--tls-cert-file", cert, "--tls-key-file", key, command=["redis-server"]
    ) as store:
        store.wait_for("Ready to accept")
        more = [
            "--tls-mutual",
            "--api-key",
            "k",
            "--decode-tp",
            2,
            "--kv-transport",
            "tcp",
            "--redis-url",
            url,
        ]
        with Mesh(tiny(), *flags, *more, client=tls | {"api_key": "k"}) as mesh:
            done = mesh.client.generate(prompt := fresh_prompt(50), max_tokens=5, **EXACT)
            assert_parity(mesh.model, prompt, done.choices[0])
            assert (bool(mesh.received(transport="grpc")), mesh.client.status()["redis"]) == (
                True,
                "connected",
            )
            assert http(f"http://{mesh.http}/v1/completions", {"prompt": "a"}, "k")[0] == 200
            assert run("status", "--address", mesh.grpc, "--api-key", "k", *flags).returncode == 0
            assert code_of(mesh.client.drain, "any") is Code.PERMISSION_DENIED

            untrusted = {
                "tls_cert": certificates / "untrusted.pem",
                "tls_key": certificates / "untrusted.key",
            }
            for given in ({}, tls | {"tls_cert": None, "tls_key": None}, tls | untrusted):
                with Client(mesh.grpc, api_key="k", **given) as client:
                    assert code_of(client.status) is Code.UNAVAILABLE
            assert "p%40ss" not in mesh.output


@pytest.mark.slow
def test_a_response_is_kept_for_its_key_alone_and_x_api_key_is_a_key(mesh_with_keys):
    url = f"http://{mesh_with_keys.http}"
    response = json.loads(http(f"{url}/v1/responses", {"input": "Hi", "max_output_tokens": 1}, KEYS[0])[1])
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    for route, body in [
        (f"responses/{response['id']}", None),
        ("responses", {"previous_response_id": response["id"], "max_output_tokens": 1}),
        ("responses", {"input": [reference], "max_output_tokens": 1}),
    ]:
        assert [http(f"{url}/v1/{route}", body, key)[0] for key in (*KEYS[:2], None)] == [200, 404, 401]
    with redis.Redis.from_url(mesh_with_keys.redis_url.replace("redis.sock", "responses.sock")) as store:
        assert all(3500 < store.ttl(key) <= 3600 for key in store.keys("kvbaton:v1:response:*") or ["none"])

    with anthropic.Anthropic(base_url=url, api_key=KEYS[1]) as client:
        request = {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
        assert client.messages.create(**request).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.with_options(api_key="wrong").messages.create(**request)


@pytest.mark.slow
def test_https_and_cors(mesh, tiny, certificates):
    cert, page = certificates / "mesh.pem", "https://app.example"
    done = run("serve", tiny(), "--ssl-certfile", cert, "--ssl-keyfile", certificates / "untrusted.key")
    assert (done.returncode, "--ssl-keyfile cannot be used" in done.stderr) == (1, True)

    def ask(connection, method, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with closing(connection):
            connection.request(
                method, "/v1/models", headers=headers | {"Access-Control-Request-Headers": "x-api-key"}
            )
            return (reply := connection.getresponse()).status, reply.getheader("access-control-allow-origin")

    assert ask(HTTPConnection(mesh.http), "OPTIONS", page) == (405, None)
    flags = [
        "--ssl-certfile",
        cert,
        "--ssl-keyfile",
        certificates / "mesh.key",
        "--allowed-origins",
        f'["{page}"]',
    ]
    with Process("serve", tiny(), "--prefill", 0, "--port", 0, "--grpc-port", 0, *flags) as server:
        port, trust = (
            server.wait_for(r"API +https://\S+:(\d+)/v1")[1],
            ssl.create_default_context(cafile=cert),
        )
        for method, origin, expected in [
            ("OPTIONS", page, (200, page)),
            ("GET", page, (200, page)),
            ("OPTIONS", "https://other.example", (400, None)),
        ]:
            assert ask(HTTPSConnection("localhost", int(port), context=trust), method, origin) == expected
