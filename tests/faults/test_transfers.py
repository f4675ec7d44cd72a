"""KV transfers that come after their lease, that nobody pulls, or that are many."""

import threading
import time
from contextlib import ExitStack

import grpc
import psutil
import pytest

from kvbaton import Completion
from kvbaton.common.credentials import bearer
from kvbaton.common.sampling import with_defaults
from kvbaton.protos.v1.transfer_pb2 import PullRequest
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.protos.v1.worker_pb2 import AddRequest, Command, FollowRequest
from kvbaton.protos.v1.worker_pb2_grpc import DecodeStub, PrefillStub
from tests.support.mesh import EXACT, Mesh, fresh_prompt, frozen, wait_until
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
TOKEN = bearer("token")


@pytest.fixture(scope="module")
def running_short_lease(tiny):
    flags = ["--remote-prefill", "always", "--transfer-timeout", 0.5, "--liveness-timeout", 60]
    with Mesh(
        tiny(), *flags, "--mesh-token", "token", "--prefill-kv-blocks", 8, "--decode-kv-blocks", 16
    ) as mesh:
        yield mesh


@pytest.fixture
def short_lease(running_short_lease):
    yield running_short_lease
    running_short_lease.assert_clean()


def start(attempt_id, epoch=1):
    fields = {
        "sampling": with_defaults(Sampling(max_tokens=1)),
        "choices": [0],
        "hand_off": True,
        "request_key": "r",
        "epoch": epoch,
    }
    return Command(attempt_id=attempt_id, add_request=AddRequest(prompt_token_ids=fresh_prompt(20), **fields))


def attach(stack, group, commands):
    """Sends commands to a group as a router would, and returns its reports."""

    def send():
        yield from commands
        closed.wait()

    channel, closed = stack.enter_context(grpc.insecure_channel(group["address"])), threading.Event()
    stack.callback(closed.set)
    return (PrefillStub if group["role"] == "prefill" else DecodeStub)(channel).Attach(send(), metadata=TOKEN)


def test_kv_whose_blocks_were_reused_meanwhile_is_recomputed(short_lease):
    mesh, failed = short_lease, "kvbaton_kv_transfers_failed_total"
    prefill, decode = mesh.group("prefill")["pids"][0], mesh.group("decode")["pids"][0]
    before = mesh.received(), mesh.total("decode", failed)
    with ExitStack() as late:
        with frozen(prefill):
            next(stream := mesh.client.stream(prompt := fresh_prompt(100), max_tokens=8, **EXACT))
            wait_until(lambda: mesh.group("decode")["kv_blocks_in_use"], "the reservation")
            late.enter_context(frozen(decode))
        first = next(stream)
        mesh.client.generate(fresh_prompt(120), max_tokens=1)  # needs all 8 blocks, so waits out the lease
    assert_parity(mesh.model, prompt, Completion.of([first, *stream]).choices[0])
    assert (mesh.received(), mesh.total("decode", failed) - 1) == before


def test_a_cancelled_requests_kv_does_not_reach_the_next_user_of_its_blocks(short_lease):
    failed = short_lease.total("decode", "kvbaton_kv_transfers_failed_total")
    for _ in range(20):
        stream = short_lease.client.stream(fresh_prompt(120), max_tokens=8)
        next(stream), next(stream)
        stream.close()
        (choice,) = short_lease.client.generate(prompt := fresh_prompt(120), max_tokens=3, **EXACT).choices
        assert_parity(short_lease.model, prompt, choice)
    assert short_lease.total("decode", "kvbaton_kv_transfers_failed_total") == failed


def test_transfers_that_never_match_leave_nothing(short_lease):
    prefill = short_lease.group("prefill")
    with ExitStack() as stack:
        reports, tokens = attach(stack, prefill, map(start, range(1, 13))), 0
        while tokens < 12:  # three pools' worth, so leases must have expired
            tokens += len(next(reports).tokens)
        short_lease.assert_clean()
        stub = PrefillStub(stack.enter_context(grpc.insecure_channel(prefill["address"])))
        for attempt_id in range(1, 200):
            assert (
                stub.Follow(iter([FollowRequest(attempt_id=attempt_id)]), metadata=TOKEN).code()
                is grpc.StatusCode.NOT_FOUND
            )


def test_even_with_the_token_kv_is_served_only_while_its_lease_lasts(short_lease):
    prefill = short_lease.group("prefill")
    with ExitStack() as stack:
        channel, followed = stack.enter_context(grpc.insecure_channel(prefill["address"])), threading.Event()
        stack.callback(followed.set)

        def renewals():
            yield FollowRequest(attempt_id=1)
            while not followed.wait(0.05):
                yield FollowRequest()

        def pull(tokens):
            (held,) = location.endpoints[0].slices
            request = PullRequest(lease_id=location.lease_id, tokens={"stop": tokens}, slice=held)
            try:
                return sum(
                    piece.tokens for piece in KvTransferStub(channel).Pull(iter([request]), metadata=TOKEN)
                )
            except grpc.RpcError as error:
                return error.code()

        reports = attach(stack, prefill, [start(1)])
        next(report for report in reports if report.allocated)
        progress = next(follow := PrefillStub(channel).Follow(renewals(), metadata=TOKEN))
        location = progress.location
        while progress.ready_tokens < 20:
            progress = next(follow)
        assert [pull(20), pull(21)] == [20, grpc.StatusCode.INVALID_ARGUMENT]
        follow.cancel()
        short_lease.assert_clean()
        assert pull(20) is grpc.StatusCode.NOT_FOUND


def test_a_group_keeps_only_the_highest_epoch_of_a_request(short_lease):
    with ExitStack() as stack:
        reports, dropped = (
            attach(stack, short_lease.group("decode"), [start(1, 1), start(2, 3), start(3, 2)]),
            [],
        )
        while len(dropped) < 2:
            dropped += [(each.attempt_id, each.superseded) for each in next(reports).dropped]
        assert (dropped, short_lease.total("decode", "kvbaton_worker_jobs")) == ([(1, True), (3, True)], 1)


def test_transfers_share_their_connections(short_lease):
    def transfer():
        short_lease.client.generate(fresh_prompt(20), max_tokens=2, ignore_eos=True)
        port = int(short_lease.group("prefill")["address"].rpartition(":")[2])
        return {c.laddr.port for c in psutil.net_connections() if c.raddr and c.raddr.port == port}

    ports = transfer()
    assert all(transfer() <= ports for _ in range(50))


def test_a_call_may_be_silent_through_many_pings_and_larger_than_4_mib(short_lease):
    with frozen(short_lease.group("prefill")["pids"][0]):
        next(stream := short_lease.client.stream(fresh_prompt(20), max_tokens=2))
        time.sleep(8)  # the silence is what is tested
    assert list(stream)[-1].usage
    assert short_lease.router_total("kvbaton_resumed_requests_total") == 0
    assert len(short_lease.client.tokenize("\N{SMILING FACE WITH HALO}" * 2**20)) == 4 * 2**20 + 1
