"""Where a group's ranks go: a pure function of the detected nodes and the layout.

The order in which nodes are listed makes no difference.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvbaton.common.errors import Code, KvbatonError, one_of
from kvbaton.engine.devices.core_shares import CoreShare, divide_cores
from kvbaton.engine.devices.gpu_npu import VISIBLE_DEVICES_VARIABLES
from kvbaton.engine.devices.hardware import DEVICE_NOUNS, Device, DeviceKind, Node, TpuSlice, pluralize
from kvbaton.engine.devices.tpu import chips_in_boxes, tpu_environments, valid_tp_sizes
from kvbaton.engine.sharding import Layout

_Location = tuple[Node, Device | None]  # where one rank can run; the device is None on a CPU


@dataclass(frozen=True)
class RankPlacement:
    """Where one rank runs. Which shard it holds is decided later, when it joins its stage's collective."""

    node: Node
    device: Device | None  # None on a CPU
    stage: int
    ordinal: int  # its proposed rank within its stage; the device runtime may assign another
    local_rank: int  # its index among the ranks of its stage on the same host
    local_size: int  # the number of those ranks
    share: CoreShare  # its part of its host's cores
    environment: Mapping[str, str | None]  # None unsets a variable


def choose_kind(wanted: str, nodes: Sequence[Node]) -> DeviceKind:
    """The kind that `wanted` names. For "auto", the accelerator on most nodes, or "cpu" if none has one."""
    found = Counter(node.hardware.kind for node in _sorted_nodes(nodes) if node.hardware.kind != "cpu")
    return next((kind for kind in DEVICE_NOUNS if kind == wanted), None) or max(
        found, key=found.__getitem__, default="cpu"
    )


def place(
    nodes: Sequence[Node], layout: Layout, kind: DeviceKind, threads: int | None = None
) -> list[RankPlacement]:
    """A placement for each rank, in stage order.

    `threads` limits the threads of all the ranks together. None means one thread for each core.
    """
    nodes = _sorted_nodes(nodes)
    if kind == "cpu" or (kind == "xla" and all(node.hardware.xla_on_cpu for node in nodes)):
        stages, threads_per_rank = _place_on_cpus(nodes, layout, threads)
    else:
        stages, threads_per_rank = _place_on_accelerators(nodes, layout, kind), 1
    hosts = Counter(node.hardware.host_id for stage in stages for node, _ in stage)
    shares: dict[str, list[CoreShare]] = {}
    placements = []
    for index, stage in enumerate(stages):
        on_host = [node.hardware.host_id for node, _ in stage]
        for ordinal, ((node, device), environment) in enumerate(
            zip(stage, _environments(kind, stage), strict=True)
        ):
            host, cpu = node.hardware.host_id, node.hardware.cpu
            if host not in shares:
                budget = (
                    min(cpu.threads, threads_per_rank * hosts[host])
                    if threads_per_rank
                    else min(threads or cpu.threads, len(cpu.cores))
                )
                shares[host] = divide_cores(cpu.cores, budget, hosts[host])
            local = on_host[:ordinal].count(host), on_host.count(host)
            placements.append(
                RankPlacement(node, device, index, ordinal, *local, shares[host].pop(0), environment)
            )
    return placements


def pick_devices(free: Sequence[str], layout: Layout, kind: DeviceKind) -> list[str] | None:
    """The names of a group's devices, from a host's free ones. None if they are too few."""
    usable = chips_in_boxes(free, layout.tp) if kind == "xla" else list(free)
    return usable[: layout.ranks] if len(usable) >= layout.ranks else None


def as_if_idle(nodes: Sequence[Node]) -> list[Node]:
    return [replace(node, free=node.resources or {}, taken=frozenset()) for node in nodes]


def _sorted_nodes(nodes: Sequence[Node]) -> list[Node]:
    def key(node: Node) -> tuple[int, str, str, str]:
        slice = _slice_of(node)
        return (slice and slice.worker_id) or 0, node.address, node.hardware.host_id, node.id

    return sorted(nodes, key=key)


def _slice_of(node: Node) -> TpuSlice | None:
    return node.hardware.accelerators.tpu if node.hardware.accelerators else None


def _slice_key(node: Node) -> object:
    """Equal for hosts whose devices can be in one group: those of one TPU slice, or all without TPUs."""
    if (slice := _slice_of(node)) is None:
        return None
    return (
        node.hardware.host_id
        if slice.hosts == 1
        else (node.slice_label or slice.name, slice.generation, slice.type)
    )


def _tpu_tp_sizes(hosts: dict[str, dict[str, _Location]]) -> list[int]:
    slice = next(_slice_of(node) for host in hosts.values() for node, _ in host.values())
    assert slice
    return valid_tp_sizes([len(host) for host in hosts.values()], slice)


def _in_boxes(free: list[_Location], size: int) -> list[_Location]:
    by_chip = {device.name: (node, device) for node, device in free if device}
    return [by_chip[chip] for chip in chips_in_boxes(by_chip, size)]


def _place_on_cpus(
    nodes: list[Node], layout: Layout, threads: int | None
) -> tuple[list[list[_Location]], int | None]:
    """Returns each stage's locations, and the threads for each rank, which is None without Ray."""
    if nodes[0].resources is None:  # without Ray, ranks may share a core
        return [[(nodes[0], None)] * layout.tp] * layout.pp, None
    free = [int(node.free.get("CPU", 0)) for node in nodes]

    def locations(threads_per_rank: int) -> list[list[_Location]]:
        return [[(node, None)] * (cpus // threads_per_rank) for node, cpus in zip(nodes, free, strict=True)]

    # Fewer threads for each rank are better than a stage that spans nodes and all-reduces over a network.
    choices = range(max((threads or sum(free)) // layout.ranks, 1), 0, -1)
    for may_span in (False, True):
        for threads_per_rank in choices:
            if stages := _assign_stages(locations(threads_per_rank), layout, may_span):
                return stages, threads_per_rank
    total = sum(int((node.resources or {}).get("CPU", 0)) for node in nodes)
    raise KvbatonError(
        f"{layout} needs {pluralize(layout.ranks, 'CPU')}, but the Ray cluster has {sum(free)} free of "
        f"{total} on {pluralize(len(nodes), 'node')}. Add nodes, or lower --tp or --pp.",
        Code.RESOURCE_EXHAUSTED,
    )


def _place_on_accelerators(nodes: list[Node], layout: Layout, kind: DeviceKind) -> list[list[_Location]]:
    """Uses the detected devices, whatever Ray lists. One that two Ray nodes see belongs to the first."""
    by_slice: dict[object, dict[str, dict[str, _Location]]] = {}  # by slice, host and device
    for node in nodes:
        for device in node.hardware.devices(kind):
            hosts = by_slice.setdefault(_slice_key(node), {})
            hosts.setdefault(node.hardware.host_id, {}).setdefault(device.id, (node, device))
    largest_first = sorted(by_slice.values(), key=lambda hosts: -sum(map(len, hosts.values())))
    for hosts in largest_first:
        free = [
            [location for id, location in host.items() if id not in location[0].taken]
            for host in hosts.values()
        ]
        if kind != "xla":
            stages = _assign_stages(free, layout, may_span=True)
        elif layout.tp not in _tpu_tp_sizes(hosts):
            continue
        elif layout.tp <= (chips_per_host := max(map(len, hosts.values()))):
            stages = _assign_stages([_in_boxes(each, layout.tp) for each in free], layout, may_span=False)
        else:  # a TPU runtime that spans hosts needs every chip of each host
            stages = _assign_stages(
                [locations for locations in free if len(locations) == chips_per_host], layout, may_span=True
            )
        if stages:
            return stages
    raise _does_not_fit_error(nodes, layout, kind, largest_first[0] if largest_first else {})


def _assign_stages(
    hosts: list[list[_Location]], layout: Layout, may_span: bool
) -> list[list[_Location]] | None:
    """Puts each stage on one host if one has room, and otherwise on as few as possible."""
    stages = []
    for _ in range(layout.pp):
        large_enough = [locations for locations in hosts if len(locations) >= layout.tp][:1]
        stage: list[_Location] = []
        for locations in large_enough or (sorted(hosts, key=len, reverse=True) if may_span else []):
            needed = layout.tp - len(stage)
            stage += locations[:needed]
            del locations[:needed]
        if len(stage) < layout.tp:
            return None
        stages.append(stage)
    return stages


def _does_not_fit_error(
    nodes: list[Node], layout: Layout, kind: DeviceKind, hosts: dict[str, dict[str, _Location]]
) -> KvbatonError:
    noun = DEVICE_NOUNS[kind]
    locations = [(id, node) for host in hosts.values() for id, (node, _) in host.items()]
    free = sum(id not in node.taken for id, node in locations)
    scope = "this slice" if kind == "xla" else "this host" if nodes[0].resources is None else "this cluster"
    message = (
        f"{layout} needs {pluralize(layout.ranks, noun)}, but {scope} has {pluralize(len(locations), noun)}"
    )
    message += f" on {pluralize(len(hosts), 'host')}" if locations and scope != "this host" else ""
    message += f", of which {free} free." if free < len(locations) else "."
    if free:
        sizes = (
            f"TP {one_of(size for size in _tpu_tp_sizes(hosts) if size <= free)}, with "
            if kind == "xla"
            else ""
        )
        message += f" What fits: {sizes}TP x PP up to {free}."
    if kind == "xla" and free >= layout.ranks and layout.tp in _tpu_tp_sizes(hosts):
        message += f" A stage's chips must be consecutive, and start at a multiple of {layout.tp}."
    for node in nodes:
        if (found := node.hardware.accelerators) and found.kind == kind:
            message += "".join(f" On {node}: {problem}" for problem in found.problems)
    if not locations:
        message += " To serve without them, pass --device cpu."
        message += " To try XLA on the CPU, set PJRT_DEVICE=CPU." if kind == "xla" else ""
    return KvbatonError(message, Code.RESOURCE_EXHAUSTED)


def _environments(kind: DeviceKind, stage: list[_Location]) -> list[dict[str, str | None]]:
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
    return [{**order, VISIBLE_DEVICES_VARIABLES[kind]: visible} for visible in names]
