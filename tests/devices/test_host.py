import pytest

from kvbaton.common.addresses import advertised, join_address
from kvbaton.engine.devices import host
from tests.support.devices import tree

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable:   {40 << 20} kB\n"}


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 40),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 40),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "sys/fs/cgroup/pod/app/memory.max": "max",
                "sys/fs/cgroup/pod/memory.max": 8 * GIB,
                "sys/fs/cgroup/pod/memory.current": 3 * GIB,
                "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file {GIB}",
            },
            7,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            },
            3,
        ),
    ],
)
def test_available_memory_honours_cgroups(tmp_path, files, gib):
    assert host.available_memory(tree(tmp_path, MEMINFO | files)) == gib * GIB


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            1,
        ),
    ],
)
def test_threads_honour_a_cpu_quota(tmp_path, files, threads):
    assert host.thread_budget(16, tree(tmp_path, files)) == threads


def test_a_core_counts_once_however_many_threads_it_has(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
        for i in range(8)
    }
    assert host.usable_cores(tree(tmp_path, files), allowed=[0, 1, 4, 5, 6]) == [0, 1, 6]


def test_core_lists():
    assert host.parse_cores("8,0-3") == [0, 1, 2, 3, 8]
    assert host.format_ranges([8, 0, 1, 2, 3]) == "0-3,8"


@pytest.mark.parametrize(
    ("given", "address"),
    [
        (None, "127.0.0.1:7"),
        ("node", "node:7"),
        ("node:9", "node:9"),
        ("::1", "[::1]:7"),
        ("[::1]:9", "[::1]:9"),
    ],
)
def test_advertised_addresses(given, address):
    assert join_address(*advertised("127.0.0.1", 7, given)) == address


def test_idle_time_is_read_for_each_cpu(tmp_path):
    stat = "cpu  9 0 9 1050 7 0\ncpu0 4 0 5 250 3 0\ncpu12 5 0 4 800 4 0\nintr 1 2 3 4 5"
    assert host.idle_seconds(tree(tmp_path, {"proc/stat": stat})) == {0: 2.5, 12: 8}
