import grpc
import pytest
import redis
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvbaton import AsyncClient, Client, Code, KvbatonError
from kvbaton.protos.v1.router_pb2 import RequestRecord
from tests.support.mesh import code_of, free_port, fresh_prompt, frozen, metric, wait_until
from tests.support.tiny import BOS


def test_events_carry_the_id_and_seed_first_then_offsets_and_usage_last(mesh):
    first, *events = mesh.client.stream("Hello", max_tokens=9, n=2, ignore_eos=True)
    assert (first.token_ids, len(first.request_id)) == ([], 32)
    made = [[], []]
    for event in events:
        assert event.offset == len(made[event.choice])
        made[event.choice] += event.token_ids
    assert [event.usage is not None for event in events] == [False] * (len(events) - 1) + [True]
    again = mesh.client.generate("Hello", max_tokens=9, n=2, ignore_eos=True, seed=first.seed)
    assert [choice.token_ids for choice in again.choices] == made


async def test_the_async_client_matches_the_blocking_one(mesh):
    chat, options = [{"role": "user", "content": "Hi"}], {"seed": 1, "max_tokens": 8}
    async with AsyncClient(mesh.grpc) as client:
        done = await client.generate(chat, **options)
        assert done.choices == mesh.client.generate(await client.tokenize(chat), **options).choices
        assert (
            await client.detokenize([BOS, *b"hi"])
            == mesh.client.detokenize(mesh.client.tokenize("hi"))
            == "<s>hi"
        )
        assert (await client.get_request(done.request_id))["state"] == "finished"
        assert (await client.status())["ready"]
        with pytest.raises(KvbatonError, match="top_p"):
            await client.generate(chat, top_p=2)


def test_cancel_ends_the_stream_and_frees_the_blocks(mesh):
    with frozen(*mesh.group("prefill")["pids"]):
        next(stream := mesh.client.stream(fresh_prompt(50), request_id="to-cancel"))
        assert code_of(mesh.client.generate, "again", request_id="to-cancel") is Code.ALREADY_EXISTS
        assert mesh.client.get_request("to-cancel")["state"] == "running"
        mesh.client.cancel("to-cancel")
        assert code_of(list, stream) is Code.CANCELLED
    assert mesh.client.get_request("to-cancel")["state"] == "cancelled"
    assert code_of(mesh.client.cancel, "unheard-of") is Code.NOT_FOUND


def test_a_request_whose_caller_left_can_still_be_cancelled(mesh):
    with frozen(*mesh.group("prefill")["pids"]):
        request_id = next(stream := mesh.client.stream(fresh_prompt(50))).request_id
        stream.close()
        wait_until(lambda: mesh.client.get_request(request_id)["state"] == "disconnected", "the disconnect")
    mesh.client.cancel(request_id)
    assert mesh.client.get_request(request_id)["state"] == "cancelled"


def test_the_journal_holds_the_request_and_every_key_expires(mesh):
    done = mesh.client.generate(prompt := fresh_prompt(30), max_tokens=5, ignore_eos=True)
    store = redis.Redis.from_url(mesh.redis_url)

    def finished():
        record = RequestRecord.FromString(
            b"".join(store.hmget(f"kvbaton:v1:request:{done.request_id}", "request", "progress"))
        )
        return record.choices and record.choices[0].finish_reason and record

    record = wait_until(finished, "the journal")
    assert (record.prompt_token_ids, record.sampling.seed) == (prompt, done.seed)
    assert record.choices[0].token_ids == done.choices[0].token_ids
    assert mesh.client.get_request(done.request_id)["choices"][0]["token_ids"] == done.choices[0].token_ids
    assert all(key.startswith(b"kvbaton:v1:") and store.ttl(key) != -1 for key in store.scan_iter())


def test_every_service_has_health_reflection_and_metrics(mesh):
    mesh.client.generate("Hi", max_tokens=3)
    status = mesh.client.status()
    for service, name in zip(
        [*status["groups"], *status["routers"]], ["Prefill", "Decode", "Router"], strict=True
    ):
        with grpc.insecure_channel(service["address"]) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.SERVING
            pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
            assert pool.FindServiceByName(f"kvbaton.v1.{name}").methods
        counter = "kvbaton_generated_tokens_total" if name == "Router" else "kvbaton_sampled_tokens_total"
        assert metric(service["metrics_address"], counter) > 0


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("a", {"temperature": float("nan")}),
        ("a", {"request_id": "a b"}),
        ("a", {"colour": 1}),
        ("\ud800", {}),
        ([], {}),
    ],
)
def test_bad_arguments(mesh, prompt, options):
    assert code_of(mesh.client.generate, prompt, **options) is Code.INVALID_ARGUMENT
    assert code_of(mesh.client.detokenize, [259]) is Code.INVALID_ARGUMENT


def test_a_missing_router_is_named():
    with Client(address := f"127.0.0.1:{free_port()}") as client, pytest.raises(KvbatonError, match=address):
        client.status()
