"""Detects TPU chips, and builds the environment that lets the TPU runtime start without a metadata server."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from kvbaton.common.errors import KvbatonError, one_of
from kvbaton.engine.devices.gpu_npu import filter_visible
from kvbaton.engine.devices.hardware import Accelerators, Device, Node, TpuSlice, pluralize
from kvbaton.engine.devices.host import read
from kvbaton.engine.devices.pci import pci_devices

FIRST_PORT = 8476
# The attention kernel keeps the page table in the TPU's scalar memory, and this many entries fill half of it.
MAX_PAGE_TABLE_ENTRIES = 128 << 10


@dataclass(frozen=True)
class TpuGeneration:
    device_id: str
    hbm_gib: int
    type_units_per_chip: int  # the N of a type such as v5p-N counts cores (2) or chips (1)
    axes: int  # the dimensions of its interconnect
    subsystem_id: str | None = None
    vfio: bool = True  # its device node is dev/vfio/GROUP, not dev/accelN
    megacore: bool = False
    functions: int = 1  # PCI functions for each chip
    supported: bool = True  # torch_xla cannot open a single chip of the others, which it sees as two devices


GENERATIONS = {
    "v2": TpuGeneration("0x0027", 16, 2, 2, subsystem_id="0x004e", vfio=False, supported=False),
    "v3": TpuGeneration("0x0027", 32, 2, 2, subsystem_id="0x004f", vfio=False, supported=False),
    "v4": TpuGeneration("0x005e", 32, 2, 3, vfio=False, megacore=True),
    "v5litepod": TpuGeneration("0x0063", 16, 1, 2),
    "v5p": TpuGeneration("0x0062", 95, 2, 3, megacore=True),
    "v6e": TpuGeneration("0x006f", 32, 1, 2),
    "tpu7x": TpuGeneration("0x0076", 192, 2, 3, functions=2, supported=False),
}


def detect_tpu(root: Path, variables: Mapping[str, str]) -> Accelerators | None:
    for name, generation in GENERATIONS.items():
        functions = [
            path
            for path in pci_devices(root, "0x1ae0")
            if read(path / "device") == generation.device_id
            and generation.subsystem_id in (None, read(path / "subsystem_device"))
        ]
        if functions:
            return _describe_chips(root, variables, name, functions)
    return None


def _describe_chips(
    root: Path, variables: Mapping[str, str], name: str, functions: list[Path]
) -> Accelerators:
    generation = GENERATIONS[name]

    def has_node(index: int, function: Path) -> bool:
        if not generation.vfio:
            return (root / f"dev/accel{index}").exists()
        group = function / "iommu_group"
        return group.is_symlink() and (root / "dev/vfio" / group.readlink().name).exists()

    chips = [functions[i : i + generation.functions] for i in range(0, len(functions), generation.functions)]
    present = [Device(str(i), c[0].name) for i, c in enumerate(chips) if all(has_node(i, f) for f in c)]
    devices, problems = filter_visible("xla", present, variables)
    if len(present) < len(chips):
        nodes = "/dev/vfio/N" if generation.vfio else "/dev/accelN"
        problems += (
            f"PCI has {pluralize(len(chips), f'TPU {name} chip')}, but {len(present)} have a device "
            f"node ({nodes}). Create the VM with the TPU runtime version (image) for {name}, or pass the "
            "nodes to the container.",
        )
    if not generation.supported:
        problems += (_unsupported(name),)
    slice = _detect_slice(name, len(chips), variables)
    return Accelerators(
        "xla", f"TPU {name}", len(chips), len(present), devices, generation.hbm_gib << 30, problems, slice
    )


def _unsupported(name: str) -> str:
    supported = one_of(each for each, generation in GENERATIONS.items() if generation.supported)
    return f"TPU {name} is not supported. Use a {supported}, or pass --device cpu."


def _detect_slice(name: str, chips: int, variables: Mapping[str, str]) -> TpuSlice:
    generation, worker_id = GENERATIONS[name], variables.get("TPU_WORKER_ID", "")
    # The detected chip count overrides TPU_ACCELERATOR_TYPE, which is ignored if it names another generation.
    given = re.fullmatch(
        rf"{name}-(\d+)", variables.get("TPU_ACCELERATOR_TYPE", "").replace("v5e", "v5litepod")
    )
    total = max(int(given[1]) // generation.type_units_per_chip, chips) if given else None
    if chips != 4:  # every slice of several hosts has four chips on each
        total = chips
    return TpuSlice(
        generation=name,
        megacore=generation.megacore,
        type=f"{name}-{total * generation.type_units_per_chip}" if total else None,
        hosts=total // chips if total else None,
        name=variables.get("TPU_NAME") or None,
        worker_id=int(worker_id) if worker_id.isdecimal() else None,
        topology=variables.get("TPU_TOPOLOGY") or None,
    )


def padded_kv_shape(heads: int, head_size: int, itemsize: int) -> tuple[int, int]:
    """The KV head count and head size, padded as the TPU attention kernel needs to tile its vectors."""
    words = heads * itemsize // 2  # 4-byte words for one channel of every head's K and V
    words = 1 << (words - 1).bit_length() if words < 8 else words + -words % 8
    return words * 2 // itemsize, head_size + -head_size % 128


def check_page_table(sequences: int, context: int, block_size: int) -> None:
    if (entries := sequences * -(-context // block_size)) > MAX_PAGE_TABLE_ENTRIES:
        raise KvbatonError(
            f"A TPU takes {MAX_PAGE_TABLE_ENTRIES:,} blocks in a step, but {sequences} sequences of "
            f"{context:,} tokens have {entries:,}. "
            f"Pass --max-model-len {MAX_PAGE_TABLE_ENTRIES // sequences * block_size}, "
            "raise --block-size, or lower --max-sequences."
        )


def valid_tp_sizes(chips_by_host: Sequence[int], slice: TpuSlice) -> list[int]:
    """The numbers of these chips that can form one TPU runtime, whose chips must make a box.

    They are the powers of two within a host, and the whole slice. Nothing tells which hosts are neighbours,
    so a part of a slice may be no box.
    """
    chips = sum(chips_by_host)
    has_shape = chips.bit_count() == 1 or math.prod(_parse_topology(slice.topology)) == chips
    whole = {chips} if has_shape and slice.hosts in (None, len(chips_by_host)) else set()
    return sorted(whole | {2**power for power in range(max(chips_by_host).bit_length())})


def chips_in_boxes(free: Iterable[str], size: int) -> list[str]:
    """Those of a host's chips that are in a box of `size` free ones, in order.

    A box starts at a multiple of its size: chips 0 and 1 are neighbours, but 1 and 2 are diagonal.
    """
    boxes = groupby(sorted(free, key=int), lambda chip: int(chip) // size)
    return [chip for box in (list(chips) for _, chips in boxes) if len(box) == size for chip in box]


def _parse_topology(topology: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", topology or "")))


def _compact_topology(chips: int, axes: int) -> tuple[int, ...]:
    """The most compact 3D shape of this many chips. As in real slices, the last shortest side doubles."""
    sides = [1, 1, 1]
    while math.prod(sides) < chips:
        growing = range(axes if math.prod(sides) >= 4 else 2)
        sides[min(reversed(growing), key=sides.__getitem__)] *= 2
    return tuple(sides)


def tpu_environments(stage: Sequence[tuple[Node, Device]], slice: TpuSlice) -> list[dict[str, str | None]]:
    """The variables for each rank of one stage, whose ranks must be ordered by host.

    Each stage is a separate TPU runtime. A value of None unsets a variable.
    """
    generation = GENERATIONS[slice.generation]
    if not generation.supported:
        raise KvbatonError(_unsupported(slice.generation))
    hosts = [next(ranks)[0] for _, ranks in groupby(stage, lambda rank: rank[0].hardware.host_id)]
    on_host = _compact_topology(len(stage) // len(hosts), generation.axes)
    whole = _compact_topology(len(stage), generation.axes)
    given = _parse_topology(slice.topology)
    if len(hosts) > 1 and math.prod(given) == len(stage):
        whole = (*given, 1)[:3]
    addresses = {node.hardware.host_id: node.address if len(hosts) > 1 else "localhost" for node in hosts}
    # The port follows the chip's number, so two stages on one host never use the same port.
    ports = [FIRST_PORT + int(device.name) for _, device in stage]
    peers = [
        f"{addresses[node.hardware.host_id]}:{port}" for (node, _), port in zip(stage, ports, strict=True)
    ]
    # Only slices made of whole 4x4x4 cubes are wired as a torus.
    is_torus = generation.axes == 3 and all(side % 4 == 0 for side in whole)
    shared: dict[str, str | None] = {
        "PJRT_DEVICE": "TPU",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{slice.generation}-{len(stage) * generation.type_units_per_chip}",
        "TPU_HOST_BOUNDS": ",".join(str(a // b) for a, b in zip(whole, on_host, strict=True)),
        "TPU_CHIPS_PER_HOST_BOUNDS": ",".join(map(str, on_host)),
        "TPU_TOPOLOGY": "x".join(map(str, whole[: generation.axes])),
        "TPU_TOPOLOGY_WRAP": ",".join([str(is_torus).lower()] * 3),
        "TPU_TOPOLOGY_ALT": "false",
        "TPU_WORKER_HOSTNAMES": ",".join(addresses.values()),
        "TPU_PROCESS_ADDRESSES": ",".join(peers),
        # If inherited, these three would silently override the variables above.
        **dict.fromkeys(["TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "CLOUD_TPU_TASK_ID"]),
    }
    return [
        shared
        | {"TPU_WORKER_ID": str(list(addresses).index(node.hardware.host_id))}
        | {"TPU_VISIBLE_CHIPS": device.name, "TPU_PROCESS_PORT": str(port)}
        for (node, device), port in zip(stage, ports, strict=True)
    ]
