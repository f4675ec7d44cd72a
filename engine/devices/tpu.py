"""Finds TPU chips, and writes the environment with which their runtime asks no metadata server."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.devices.gpu_npu import visible
from kvbaton.engine.devices.hardware import Accelerators, Device, Node, TpuSlice, counted
from kvbaton.engine.devices.host import read
from kvbaton.engine.devices.pci import pci_devices

FIRST_PORT = 8476
PAGE_TABLE_ENTRIES = 128 << 10  # half of the scalar memory, where the attention kernel keeps them


@dataclass(frozen=True)
class Generation:
    device_id: str
    hbm_gib: int
    suffix_a_chip: int  # a type's suffix counts cores (2) or chips (1)
    axes: int  # of its interconnect
    subsystem_id: str | None = None
    vfio: bool = True  # its node is dev/vfio/GROUP, not dev/accelN
    megacore: bool = False
    functions: int = 1  # on PCI, for each chip


GENERATIONS = {
    "v2": Generation("0x0027", 16, 2, 2, subsystem_id="0x004e", vfio=False),
    "v3": Generation("0x0027", 32, 2, 2, subsystem_id="0x004f", vfio=False),
    "v4": Generation("0x005e", 32, 2, 3, vfio=False, megacore=True),
    "v5litepod": Generation("0x0063", 16, 1, 2),
    "v5p": Generation("0x0062", 95, 2, 3, megacore=True),
    "v6e": Generation("0x006f", 32, 1, 2),
    "tpu7x": Generation("0x0076", 192, 2, 3, functions=2),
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
            return _chips(root, variables, name, functions)
    return None


def _chips(root: Path, variables: Mapping[str, str], name: str, functions: list[Path]) -> Accelerators:
    generation = GENERATIONS[name]

    def has_node(index: int, function: Path) -> bool:
        if not generation.vfio:
            return (root / f"dev/accel{index}").exists()
        group = function / "iommu_group"
        return group.is_symlink() and (root / "dev/vfio" / group.readlink().name).exists()

    chips = [functions[i : i + generation.functions] for i in range(0, len(functions), generation.functions)]
    present = [Device(str(i), c[0].name) for i, c in enumerate(chips) if all(has_node(i, f) for f in c)]
    devices, problems = visible("xla", present, variables)
    if len(present) < len(chips):
        nodes = "/dev/vfio/N" if generation.vfio else "/dev/accelN"
        problems += (
            f"PCI has {counted(len(chips), f'TPU {name} chip')}, but {len(present)} have a device "
            f"node ({nodes}). Create the VM with the TPU runtime version (image) for {name}, or pass the "
            "nodes to the container.",
        )
    slice = _slice(name, len(chips), variables)
    return Accelerators(
        "xla", f"TPU {name}", len(chips), len(present), devices, generation.hbm_gib << 30, problems, slice
    )


def _slice(name: str, chips: int, variables: Mapping[str, str]) -> TpuSlice:
    generation, worker_id = GENERATIONS[name], variables.get("TPU_WORKER_ID", "")
    # The local count is trusted over a type's name, and a name of another generation is stale.
    given = re.fullmatch(
        rf"{name}-(\d+)", variables.get("TPU_ACCELERATOR_TYPE", "").replace("v5e", "v5litepod")
    )
    total = max(int(given[1]) // generation.suffix_a_chip, chips) if given else None
    if chips != 4:  # every slice of several hosts has four chips on each
        total = chips
    return TpuSlice(
        generation=name,
        megacore=generation.megacore,
        type=f"{name}-{total * generation.suffix_a_chip}" if total else None,
        hosts=total // chips if total else None,
        name=variables.get("TPU_NAME") or None,
        worker_id=int(worker_id) if worker_id.isdecimal() else None,
        topology=variables.get("TPU_TOPOLOGY") or None,
    )


def stored_kv(heads: int, head_size: int, itemsize: int) -> tuple[int, int]:
    """The heads and channels that the attention kernel needs for so many: those that tile its vectors."""
    words = heads * itemsize // 2  # a head has a K and a V, and a word 4 bytes
    words = 1 << (words - 1).bit_length() if words < 8 else words + -words % 8
    return words * 2 // itemsize, head_size + -head_size % 128


def check_page_table(sequences: int, context: int, block_size: int) -> None:
    if (entries := sequences * -(-context // block_size)) > PAGE_TABLE_ENTRIES:
        raise KvbatonError(
            f"A TPU takes {PAGE_TABLE_ENTRIES:,} blocks in a step, but {sequences} sequences of {context:,} "
            f"tokens have {entries:,}. Pass --max-model-len {PAGE_TABLE_ENTRIES // sequences * block_size}, "
            "raise --block-size, or lower --max-sequences."
        )


def runtime_sizes(chips: int, topology: str | None) -> list[int]:
    """How many of a slice's chips may form one runtime: a box whose sides double, or the whole as named."""
    whole = {chips} if math.prod(_sides(topology)) == chips else set()
    return sorted(whole | {2**power for power in range(chips.bit_length())})


def _sides(topology: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", topology or "")))


def _box(chips: int, axes: int) -> tuple[int, ...]:
    """The most compact one, as slices are built: the last of the shortest sides doubles."""
    sides = [1, 1, 1]
    while math.prod(sides) < chips:
        growing = range(axes if math.prod(sides) >= 4 else 2)
        sides[min(reversed(growing), key=sides.__getitem__)] *= 2
    return tuple(sides)


def tpu_environments(stage: Sequence[tuple[Node, Device]], slice: TpuSlice) -> list[dict[str, str | None]]:
    """For the ranks of one stage, host by host. A stage is a runtime of its own. None unsets a variable."""
    generation = GENERATIONS[slice.generation]
    hosts = [next(placements)[0] for _, placements in groupby(stage, lambda seat: seat[0].hardware.host_id)]
    on_host = _box(len(stage) // len(hosts), generation.axes)
    whole = _box(len(stage), generation.axes)
    given = _sides(slice.topology)
    if len(hosts) > 1 and math.prod(given) == len(stage):
        whole = (*given, 1)[:3]
    addresses = {node.hardware.host_id: node.address if len(hosts) > 1 else "localhost" for node in hosts}
    ports = [FIRST_PORT + int(device.name) for _, device in stage]  # two stages on a host never share one
    peers = [
        f"{addresses[node.hardware.host_id]}:{port}" for (node, _), port in zip(stage, ports, strict=True)
    ]
    cubes = generation.axes == 3 and all(side % 4 == 0 for side in whole)  # only these are wired as a torus
    shared: dict[str, str | None] = {
        "PJRT_DEVICE": "TPU",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{slice.generation}-{len(stage) * generation.suffix_a_chip}",
        "TPU_HOST_BOUNDS": ",".join(str(a // b) for a, b in zip(whole, on_host, strict=True)),
        "TPU_CHIPS_PER_HOST_BOUNDS": ",".join(map(str, on_host)),
        "TPU_TOPOLOGY": "x".join(map(str, whole[: generation.axes])),
        "TPU_TOPOLOGY_WRAP": ",".join([str(cubes).lower()] * 3),
        "TPU_TOPOLOGY_ALT": "false",
        "TPU_WORKER_HOSTNAMES": ",".join(addresses.values()),
        "TPU_PROCESS_ADDRESSES": ",".join(peers),
        # If inherited, these three would silently win over the above.
        **dict.fromkeys(["TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "CLOUD_TPU_TASK_ID"]),
    }
    return [
        shared
        | {"TPU_WORKER_ID": str(list(addresses).index(node.hardware.host_id))}
        | {"TPU_VISIBLE_CHIPS": device.name, "TPU_PROCESS_PORT": str(port)}
        for (node, device), port in zip(stage, ports, strict=True)
    ]
