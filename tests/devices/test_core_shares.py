import pytest

from kvbaton.engine.devices.core_shares import divide_cores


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
