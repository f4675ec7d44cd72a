import pytest

from kvbaton.engine.devices.core_shares import CoreClaim, Right, divide_cores, rights_of


@pytest.mark.parametrize(
    ("cores", "threads", "groups", "shares"),
    [
        (2, 2, 1, [((0, 1), 2)]),
        (2, 2, 2, [((0,), 1), ((1,), 1)]),
        (5, 5, 2, [((0, 1, 2), 3), ((3, 4), 2)]),
        (2, 2, 4, [((0,), 1), ((0,), 1), ((1,), 1), ((1,), 1)]),
        (4, 3, 2, [((0, 1, 2, 3), 2), ((0, 1, 2, 3), 1)]),
    ],
)
def test_cores_are_divided(cores, threads, groups, shares):
    assert [(s.cores, s.threads) for s in divide_cores(range(cores), threads, groups)] == shares


SOCKETS = [0] * 32 + [1] * 32


def usable_on_two_sockets(*groups):
    """Each group is (role, TP, PP). Returns each rank's own cores, and those that it may borrow."""
    ranks = [
        ((i, stage), role)
        for i, (role, tp, pp) in enumerate(groups)
        for stage in range(pp)
        for _ in range(tp)
    ]
    shares = divide_cores(range(64), 64, len(ranks))
    claims = [
        CoreClaim(share.cores, stage, role == "prefill")
        for share, (stage, role) in zip(shares, ranks, strict=True)
    ]
    return [
        tuple(
            {core for core, right in enumerate(row) if right is kind}
            for kind in (Right.OWNED, Right.BORROWABLE)
        )
        for row in rights_of(claims, SOCKETS)
    ]


def test_prefill_borrows_on_any_socket_and_decode_only_on_its_own():
    prefill, *_, decode = usable_on_two_sockets(*[("prefill", 1, 1)] * 2, *[("decode", 1, 1)] * 2)
    assert prefill == (set(range(16)), set(range(16, 64)))
    assert decode == (set(range(48, 64)), set(range(32, 48)))


def test_the_ranks_of_a_stage_borrow_equal_parts_and_never_the_same_core():
    (_, first), (_, second), *_ = usable_on_two_sockets(("prefill", 2, 1), ("decode", 2, 1))
    assert (len(first), len(second), first | second) == (16, 16, set(range(32, 64)))


def test_pipeline_stages_borrow_from_each_other():
    assert usable_on_two_sockets(("decode", 1, 4))[0] == (set(range(16)), set(range(16, 32)))


def test_a_core_with_no_owner_is_borrowed_but_not_one_of_a_group_that_does_not_lend():
    (rights,) = rights_of([CoreClaim([1], 0, is_prefill=True)], [0, 0, 0], reserved={0})
    assert rights == [Right.FORBIDDEN, Right.OWNED, Right.BORROWABLE]
