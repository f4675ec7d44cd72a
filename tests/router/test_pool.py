import asyncio
import random

from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import GenerateRequest
from kvbaton.protos.v1.worker_pb2 import Report
from kvbaton.router.admission import Admission
from kvbaton.router.pool import OTHERS, WARM
from tests.support.fleet import simulated_fleet

HASHES = extend_hashes([], random.Random(0).choices(range(1000), k=2048), 16)


def shortlist(fleet, suits=lambda _: True):
    return fleet.decode.shortlist(suits, lambda _: HASHES)


def test_a_small_pool_is_weighed_whole():
    fleet = simulated_fleet(1, WARM + OTHERS)
    assert shortlist(fleet) == fleet.decode.ready


def test_the_longest_prefix_is_found_among_many_that_share_its_start():
    fleet = simulated_fleet(0, 300)
    for group in fleet.decode.ready:
        fleet.receive(group, Report(cached=HASHES[:40]))
    fleet.receive(warm := fleet.groups["123"], Report(cached=HASHES[40:100]))
    lists = [shortlist(fleet) for _ in range(20)]
    assert all(found[0] is warm and len(found) <= WARM + OTHERS for found in lists)
    assert len({group for found in lists for group in found}) > 5 * OTHERS


def test_evicted_draining_and_departed_groups_are_forgotten():
    fleet = simulated_fleet(0, 300)
    evicting, draining, leaving, staying = groups = fleet.decode.ready[:4]
    for group in groups:
        fleet.receive(group, Report(cached=HASHES if group is not staying else HASHES[:50]))
    fleet.receive(evicting, Report(evicted=HASHES))
    fleet.receive(draining, Report(draining=True))
    fleet.leave(leaving)
    found = shortlist(fleet)
    assert (found[0], {draining, leaving} & set(found)) == (staying, set())


def test_the_only_group_that_suits_is_always_found():
    fleet = simulated_fleet(0, 300)
    for group in fleet.decode.ready[::37]:
        assert shortlist(fleet, lambda other, group=group: other is group) == [group]


async def test_an_answer_with_no_limit_fits_every_pool_that_leaves_it_room(tiny):
    fleet = simulated_fleet(0, 2, contexts=(100, 400))
    admission = Admission(RoutingSettings(model="m"), ModelFiles.open(str(tiny())), fleet)

    async def room(prompt_tokens, **sampling):
        request = GenerateRequest(tokens={"ids": [7] * prompt_tokens}, sampling=sampling)
        async with asyncio.timeout(10):  # it has seen a pool, and so waits for none
            return (await admission.new("", request)).job.sampling.max_tokens

    assert [await room(10), await room(90), await room(300), await room(10, max_tokens=390)] == [
        90,
        310,
        100,
        390,
    ]
