"""The cores and memory that this process may really use, read from local files."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvbaton.common.errors import KvbatonError

ROOT = Path("/")


def parse_cores(text: str) -> list[int]:
    """Reads a list in the kernel's own notation, such as `0-3,8`."""
    spans = (part.partition("-") for part in text.replace(" ", "").strip().split(",") if part)
    return sorted({core for first, _, last in spans for core in range(int(first), int(last or first) + 1)})


def format_ranges(cores: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for core in sorted(cores):
        if spans and spans[-1][1] == core - 1:
            spans[-1][1] = core
        else:
            spans.append([core, core])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def cpu_field(name: str, root: Path = ROOT) -> str:
    found = re.search(rf"^{name}\s*:(.*)$", read(root / "proc/cpuinfo"), re.MULTILINE)
    return found[1].strip() if found else ""


def cpu_flags(root: Path = ROOT) -> set[str]:
    """Linux calls them flags on x86, and features on Arm."""
    return set((cpu_field("flags", root) or cpu_field("Features", root)).split())


def allowed_cores(wanted: str | None) -> set[int]:
    """The cores of a --cores setting, or all that this process may run on."""
    allowed = os.sched_getaffinity(0)
    cores = set(parse_cores(wanted)) if wanted else allowed
    if not cores or not cores <= allowed:
        raise KvbatonError(f"--cores {wanted} is not among this process's cores, {format_ranges(allowed)}.")
    return cores


def usable_cores(root: Path = ROOT, allowed: Iterable[int] | None = None) -> list[int]:
    """One logical CPU for each allowed physical core, sorted by socket.

    A core's second hardware thread shares its vector units, so the compute kernels gain nothing from it.
    """
    cores: dict[tuple[int, int], int] = {}
    for cpu in sorted(os.sched_getaffinity(0) if allowed is None else allowed):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings = parse_cores(read(topology / "thread_siblings_list")) or [cpu]
        cores.setdefault((int(read(topology / "physical_package_id") or 0), siblings[0]), cpu)
    return [cores[key] for key in sorted(cores)]


def numa_node_of_cpus(root: Path = ROOT) -> defaultdict[int, int]:
    lists = sorted(root.glob("sys/devices/system/node/node*/cpulist"))
    return defaultdict(int, {cpu: node for node, path in enumerate(lists) for cpu in parse_cores(read(path))})


def numa_nodes_of(cpus: Iterable[int]) -> tuple[int, ...]:
    node_of = numa_node_of_cpus()
    return tuple(sorted({node_of[cpu] for cpu in cpus}))


def cpu_quota(root: Path = ROOT) -> float:
    """The cgroups' CPU quota, in cores. It is infinite if there is no limit."""
    quotas = [math.inf]
    for group in _cgroups("cpu", root):
        version_1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        quota, period = read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def thread_budget(cores: int, root: Path = ROOT) -> int:
    """How many threads to run on `cores` cores. Threads beyond the CPU quota would get them all throttled."""
    return max(1, int(min(cores, cpu_quota(root))))


def idle_seconds(root: Path = ROOT) -> dict[int, float]:
    """How long each CPU has been idle since the host started."""
    found = re.findall(r"^cpu(\d+)(?: \d+){3} (\d+)", read(root / "proc/stat"), re.MULTILINE)
    return {int(cpu): int(ticks) / os.sysconf("SC_CLK_TCK") for cpu, ticks in found}


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be allocated, within the host's memory and every enclosing cgroup's."""
    available = [1024 * _read_counter(root / "proc/meminfo", "MemAvailable:")]
    for group in _cgroups("memory", root):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(read(group / "memory.current") or read(group / "memory.usage_in_bytes") or 0)
            stat = group / "memory.stat"
            page_cache = sum(
                _read_counter(stat, f"total_{name}") or _read_counter(stat, name)
                for name in ("active_file", "inactive_file")
            )
            available.append(int(limit) - used + page_cache)
    return max(min(available), 0)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 2's hierarchy or version 1's."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _read_counter(path: Path, key: str) -> int:
    found = re.search(rf"^{key}\s+(\d+)", read(path), re.MULTILINE)
    return int(found[1]) if found else 0


def read(path: Path) -> str:
    """The text of a /proc or /sys file, or "" if it does not exist."""
    return path.read_text().strip() if path.is_file() else ""
