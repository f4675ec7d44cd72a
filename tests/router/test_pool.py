import random

from kvbaton.common.block_hash import extend_hashes
from kvbaton.protos.v1.worker_pb2 import Report
from kvbaton.router.workers.pool import AT_RANDOM, BY_CACHE
from tests.support.registry import simulated_registry

HASHES = extend_hashes([], random.Random(0).choices(range(1000), k=2048), 16)


def shortlist(registry, eligible=lambda _: True):
    return registry.decode.shortlist(eligible, lambda _: HASHES)


def test_every_group_of_a_small_pool_is_shortlisted():
    registry = simulated_registry(1, BY_CACHE + AT_RANDOM)
    assert shortlist(registry) == registry.decode.ready


def test_the_longest_prefix_is_found_among_many_that_share_its_start():
    registry = simulated_registry(0, 300)
    for group in registry.decode.ready:
        registry.on_report(group, Report(cached=HASHES[:40]))
    registry.on_report(warm := registry.groups["123"], Report(cached=HASHES[40:100]))
    lists = [shortlist(registry) for _ in range(20)]
    assert all(found[0] is warm and len(found) <= BY_CACHE + AT_RANDOM for found in lists)
    assert len({group for found in lists for group in found}) > 5 * AT_RANDOM


def test_evicted_draining_and_departed_groups_are_forgotten():
    registry = simulated_registry(0, 300)
    evicting, draining, leaving, staying = groups = registry.decode.ready[:4]
    for group in groups:
        registry.on_report(group, Report(cached=HASHES if group is not staying else HASHES[:50]))
    registry.on_report(evicting, Report(evicted=HASHES))
    registry.on_report(draining, Report(draining=True))
    registry.remove(leaving)
    found = shortlist(registry)
    assert (found[0], {draining, leaving} & set(found)) == (staying, set())


def test_the_only_eligible_group_is_always_found():
    registry = simulated_registry(0, 300)
    for group in registry.decode.ready[::37]:
        assert shortlist(registry, lambda other, group=group: other is group) == [group]
