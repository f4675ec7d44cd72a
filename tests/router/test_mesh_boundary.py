"""Which groups and routers are a mesh's own, and what the status says about a mix."""

import pytest

from kvbaton import KvbatonError
from kvbaton.common.mesh_identity import are_of_different_meshes, keys_digest
from kvbaton.common.model.fingerprint import PROTOCOL
from kvbaton.common.settings import GatewaySettings
from kvbaton.gateway.discovery import RouterPicker
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE, GroupInfo
from kvbaton.protos.v1.worker_pb2 import Report
from kvbaton.router.workers.mesh_boundary import MeshBoundary
from kvbaton.router.workers.problems import group_problems, router_problems, unused_group_problems
from kvbaton.router.workers.registry import WorkerRegistry
from tests.support.engine import ONE_PART

NO_KEYS = keys_digest(GatewaySettings.without_env())


def router(weights="a", name="a", keys=NO_KEYS, **fields):
    return RouterStatus(model_ids=[weights], model=name, keys_digest=keys, address=weights, **fields)


def add(registry, id, weights, protocol=PROTOCOL, **fields):
    fingerprint = {"weights": weights, "quantization": "none", "protocol": protocol}
    info = GroupInfo(id=id, role=ROLE_DECODE, address=id, model_id=weights, fingerprint=fingerprint, **fields)
    return registry.add(Report(info=info))


def registry_of(me, is_named=False):
    return WorkerRegistry(
        {"protocol": PROTOCOL}, lambda tp, pp: ONE_PART, boundary=MeshBoundary(me, is_named)
    )


def test_routers_of_one_mesh_may_differ_in_one_way():
    changes = [{"weights": "b"}, {"name": "b"}, {"keys": "b"}]
    for one in changes:
        for other in changes:
            assert are_of_different_meshes(router(), router(**one | other)) is (one != other)


def test_a_drain_adopts_the_groups_on_standby_but_not_another_meshs():
    registry = registry_of(me := router())
    own, new, theirs = (add(registry, weights, weights) for weights in "anb")
    routers, groups = [me, router("b", "b")], [own.info, new.info, theirs.info]
    assert (registry.boundary.own_routers(routers), registry.boundary.own_groups(groups, routers)) == (
        [me],
        groups[:2],
    )
    assert [registry.is_on_standby(group) for group in (own, new, theirs)] == [False, True, True]
    registry.on_report(own, Report(draining=True))
    assert (me.model_ids, list(registry.decode_groups_in_service())) == (["a", "n"], [new])
    assert registry.boundary.own_groups(groups, [me]) == groups[:2]  # the other mesh's router is down
    assert registry.boundary.own_groups(groups, [me, router("n", "n")]) == groups[:1]  # it was no rollout


def test_a_restarted_router_follows_a_rollback_from_the_groups_that_it_has_used():
    registry = registry_of(router())
    draining, staying, own = (add(registry, id, id[0]) for id in ("n1", "n2", "a"))
    draining.requests_sent = 1
    registry.on_report(draining, Report(draining=True))
    assert list(registry.decode_groups_in_service()) == [staying, own]


def test_groups_that_might_be_either_meshs_are_not_used_and_the_status_says_why():
    """As when the routers' folders have no weights."""
    boundary = MeshBoundary(me := router("folder-a"), is_named=False)
    groups = [GroupInfo(id=id, model_id=id, fingerprint={"protocol": "1"}) for id in "ab"]
    assert boundary.own_groups(groups, [me, router("folder-b", "b")]) == []
    disputed, unsigned = unused_group_problems(boundary.disputed, groups[:1])
    assert ("--mesh-name" in disputed, "speaks protocol version 1" in unsigned) == (True, True)


def test_a_named_mesh_uses_new_weights_at_once():
    registry = registry_of(router(), is_named=True)
    assert not registry.is_on_standby(add(registry, "new", "n"))


def test_each_kind_of_mix_is_a_problem():
    registry = registry_of(router())
    groups = [add(registry, "1", "a", adapters={"sql": "1"}), add(registry, "2", "a", adapters={"sql": "1"})]
    assert [*group_problems(groups), *router_problems([router(), router()])] == []
    for other, words in [
        (add(registry, "3", "b"), "different weights"),
        (add(registry, "4", "a", adapters={"sql": "2"}), "2 different adapters with the name sql"),
        (add(registry, "5", "a", "1"), f"speaks protocol version 1, and the router {PROTOCOL}"),
    ]:
        (problem,) = group_problems([*groups, other])
        assert words in problem
    for other, words in [(router(prompt_digest="x"), "chat template"), (router("b"), "different weights")]:
        (problem,) = router_problems([router(), other])
        assert words in problem


def test_a_gateway_keeps_to_one_mesh_or_says_why_it_has_none():
    picker, a, b = RouterPicker(GatewaySettings.without_env()), router(), router("b", "b")
    with pytest.raises(KvbatonError, match="this gateway's API keys"):
        picker.addresses([router(keys="other")])
    with pytest.raises(KvbatonError, match="--mesh-name"):
        picker.addresses([a, b])
    assert picker.addresses([a]) == picker.addresses([a, b]) == ["a"]
    with pytest.raises(KvbatonError, match="--mesh-name"):
        picker.addresses([b])
    assert picker.addresses([b, router("c", "c")]) == ["c"]  # which has replaced a
