"""Where a group's ranks go: a pure function of the detected nodes and the layout.

The order in which nodes are listed makes no difference.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvbaton.common.errors import Code, KvbatonError, one_of
from kvbaton.engine.devices.gpu_npu import VISIBLE
from kvbaton.engine.devices.hardware import NOUNS, Device, Kind, Node, TpuSlice, counted
from kvbaton.engine.devices.shares import Share, divide_cores
from kvbaton.engine.devices.tpu import runtime_sizes, tpu_environments
from kvbaton.engine.sharding import Layout

_Spot = tuple[Node, Device | None]


@dataclass(frozen=True)
class RankPlacement:
    """One rank's place. Which shard it holds is settled later, by its collective."""

    node: Node
    device: Device | None  # None on a CPU
    stage: int
    ordinal: int  # what it proposes to its stage's collective
    local_rank: int  # among its stage's ranks on its host
    local_size: int
    share: Share  # of its host's cores
    environment: Mapping[str, str | None]  # None unsets a variable


def choose_kind(wanted: str, nodes: Sequence[Node]) -> Kind:
    found = Counter(node.hardware.kind for node in _in_order(nodes) if node.hardware.kind != "cpu")
    return next((kind for kind in NOUNS if kind == wanted), None) or max(
        found, key=found.__getitem__, default="cpu"
    )


def place(
    nodes: Sequence[Node], layout: Layout, kind: Kind, threads: int | None = None
) -> list[RankPlacement]:
    """Stage by stage. `threads` is the most for all the ranks together; None is one for each core."""
    nodes = _in_order(nodes)
    if kind == "cpu" or (kind == "xla" and all(node.hardware.xla_on_cpu for node in nodes)):
        stages, each = _on_cpus(nodes, layout, threads)
    else:
        stages, each = _on_accelerators(nodes, layout, kind), 1
    hosts = Counter(node.hardware.host_id for stage in stages for node, _ in stage)
    shares: dict[str, list[Share]] = {}
    placements = []
    for index, stage in enumerate(stages):
        on_host = [node.hardware.host_id for node, _ in stage]
        for ordinal, ((node, device), environment) in enumerate(
            zip(stage, _environments(kind, stage), strict=True)
        ):
            host, cpu = node.hardware.host_id, node.hardware.cpu
            if host not in shares:
                budget = (
                    min(cpu.threads, each * hosts[host])
                    if each
                    else min(threads or cpu.threads, len(cpu.cores))
                )
                shares[host] = divide_cores(cpu.cores, budget, hosts[host])
            local = on_host[:ordinal].count(host), on_host.count(host)
            placements.append(
                RankPlacement(node, device, index, ordinal, *local, shares[host].pop(0), environment)
            )
    return placements


def as_if_idle(nodes: Sequence[Node]) -> list[Node]:
    return [replace(node, free=node.resources or {}, taken=frozenset()) for node in nodes]


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    def key(node: Node) -> tuple[int, str, str, str]:
        slice = _slice_of(node)
        return (slice and slice.worker_id) or 0, node.address, node.hardware.host_id, node.id

    return sorted(nodes, key=key)


def _slice_of(node: Node) -> TpuSlice | None:
    return node.hardware.accelerators.tpu if node.hardware.accelerators else None


def _slice_key(node: Node) -> object:
    """Equal for hosts whose devices may serve together."""
    if (slice := _slice_of(node)) is None:
        return None
    return (
        node.hardware.host_id
        if slice.hosts == 1
        else (node.slice_label or slice.name, slice.generation, slice.type)
    )


def _tpu_sizes(hosts: dict[str, dict[str, _Spot]]) -> list[int]:
    slices = [_slice_of(node) for host in hosts.values() for node, _ in host.values()]
    return runtime_sizes(len(slices), slices[0].topology if slices[0] else None)


def _on_cpus(nodes: list[Node], layout: Layout, threads: int | None) -> tuple[list[list[_Spot]], int | None]:
    """Also gives the threads of each rank, where Ray counts them."""
    if nodes[0].resources is None:  # without Ray, ranks may share a core
        return [[(nodes[0], None)] * layout.tp] * layout.pp, None
    free = [int(node.free.get("CPU", 0)) for node in nodes]

    def spots(each: int) -> list[list[_Spot]]:
        return [[(node, None)] * (cpus // each) for node, cpus in zip(nodes, free, strict=True)]

    # Fewer threads on one node beat more threads and a network between them.
    choices = range(max((threads or sum(free)) // layout.ranks, 1), 0, -1)
    for may_span in (False, True):
        for each in choices:
            if stages := _fill(spots(each), layout, may_span):
                return stages, each
    total = sum(int((node.resources or {}).get("CPU", 0)) for node in nodes)
    raise KvbatonError(
        f"{layout} needs {counted(layout.ranks, 'CPU')}, but the Ray cluster has {sum(free)} free of "
        f"{total} on {counted(len(nodes), 'node')}. Add nodes, or lower --tp or --pp.",
        Code.RESOURCE_EXHAUSTED,
    )


def _on_accelerators(nodes: list[Node], layout: Layout, kind: Kind) -> list[list[_Spot]]:
    """Device nodes count, whatever Ray lists. A device that two nodes see belongs to the first."""
    pools: dict[object, dict[str, dict[str, _Spot]]] = {}  # by slice, host and device
    for node in nodes:
        for device in node.hardware.devices(kind):
            hosts = pools.setdefault(_slice_key(node), {})
            hosts.setdefault(node.hardware.host_id, {}).setdefault(device.id, (node, device))
    largest_first = sorted(pools.values(), key=lambda hosts: -sum(map(len, hosts.values())))
    for hosts in largest_first:
        free = [[spot for id, spot in host.items() if id not in spot[0].taken] for host in hosts.values()]
        if kind != "xla":
            stages = _fill(free, layout, may_span=True)
        elif layout.tp not in _tpu_sizes(hosts):
            continue
        elif layout.tp <= (whole := max(map(len, hosts.values()))):
            stages = _fill(free, layout, may_span=False)
        else:  # a runtime over several hosts takes each one whole
            stages = _fill([spots for spots in free if len(spots) == whole], layout, may_span=True)
        if stages:
            return stages
    raise _no_room(nodes, layout, kind, largest_first[0] if largest_first else {})


def _fill(hosts: list[list[_Spot]], layout: Layout, may_span: bool) -> list[list[_Spot]] | None:
    """Keeps each stage to one host where one has the room, and otherwise to as few as it can."""
    stages = []
    for _ in range(layout.pp):
        roomy = [spots for spots in hosts if len(spots) >= layout.tp][:1]
        stage: list[_Spot] = []
        for spots in roomy or (sorted(hosts, key=len, reverse=True) if may_span else []):
            lacking = layout.tp - len(stage)
            stage += spots[:lacking]
            del spots[:lacking]
        if len(stage) < layout.tp:
            return None
        stages.append(stage)
    return stages


def _no_room(
    nodes: list[Node], layout: Layout, kind: Kind, hosts: dict[str, dict[str, _Spot]]
) -> KvbatonError:
    noun, spots = NOUNS[kind], [(id, spot[0]) for host in hosts.values() for id, spot in host.items()]
    free = sum(id not in node.taken for id, node in spots)
    whole = "this slice" if kind == "xla" else "this host" if nodes[0].resources is None else "this cluster"
    message = f"{layout} needs {counted(layout.ranks, noun)}, but {whole} has {counted(len(spots), noun)}"
    message += f" on {counted(len(hosts), 'host')}" if spots and whole != "this host" else ""
    message += f", of which {free} free." if free < len(spots) else "."
    if free:
        sizes = (
            f"TP {one_of(size for size in _tpu_sizes(hosts) if size <= free)}, with " if kind == "xla" else ""
        )
        message += f" What fits: {sizes}TP x PP up to {free}."
    for node in nodes:
        if (found := node.hardware.accelerators) and found.kind == kind:
            message += "".join(f" On {node}: {problem}" for problem in found.problems)
    if not spots:
        message += " To serve without them, pass --device cpu."
        message += " To try XLA on the CPU, set PJRT_DEVICE=CPU." if kind == "xla" else ""
    return KvbatonError(message, Code.RESOURCE_EXHAUSTED)


def _environments(kind: Kind, stage: list[_Spot]) -> list[dict[str, str | None]]:
    devices = [(node, device) for node, device in stage if device]
    if not devices:
        return [{"PJRT_DEVICE": "CPU"} if kind == "xla" else {} for _ in stage]
    if slice := _slice_of(stage[0][0]):
        return tpu_environments(devices, slice)
    # A rank sees its stage's devices on its host, and `local_rank` says which is its own.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if kind == "cuda" else {}
    names = (
        ",".join(d.name for n, d in devices if n.hardware.host_id == node.hardware.host_id)
        for node, _ in stage
    )
    return [{**order, VISIBLE[kind]: visible} for visible in names]
