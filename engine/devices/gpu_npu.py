"""Finds NVIDIA GPUs and Ascend NPUs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvbaton.common.errors import excerpt
from kvbaton.engine.devices.hardware import Accelerators, Device, DeviceKind, pluralize
from kvbaton.engine.devices.host import read
from kvbaton.engine.devices.pci import device_node_numbers, pci_devices

VISIBLE_DEVICES_VARIABLES: dict[DeviceKind, str] = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "xla": "TPU_VISIBLE_CHIPS",
}
_HIDE_ALL = ("", "-1", "none", "void", "nodevfiles")


def filter_visible(
    kind: DeviceKind, devices: Sequence[Device], variables: Mapping[str, str], uuids: Sequence[str] = ()
) -> tuple[tuple[Device, ...], tuple[str, ...]]:
    """Applies CUDA_VISIBLE_DEVICES, or its equivalent for this kind of device.

    Returns the visible devices in the variable's order, and a problem if it names one that does not exist.
    """
    value = variables.get(VISIBLE_DEVICES_VARIABLES[kind])
    if value is None or not devices:
        return tuple(devices), ()
    if value.strip().lower() in _HIDE_ALL:
        return (), ()
    chosen: dict[str, Device] = {}
    for name in map(str.strip, value.strip(", ").split(",")):
        matches = [device for device in devices if device.name == name]
        if name.startswith("GPU-"):
            matches = [
                Device(name, d.id) for d, uuid in zip(devices, uuids, strict=False) if uuid.startswith(name)
            ]
        if len(matches) != 1:  # the device runtimes also ignore everything from the first invalid entry on
            names = ", ".join(device.name for device in devices)
            problem = (
                f"{VISIBLE_DEVICES_VARIABLES[kind]} names {excerpt(name)}, but the devices are {names}. "
                "Correct or unset it."
            )
            return tuple(chosen.values()), (problem,)
        chosen.setdefault(matches[0].id, matches[0])
    return tuple(chosen.values()), ()


def detect_cuda(root: Path, variables: Mapping[str, str]) -> Accelerators | None:
    # Class 03 is a display controller; the same vendor also makes audio functions and switches.
    on_pci = sum(read(path / "class")[:4] in ("0x03", "") for path in pci_devices(root, "0x10de"))
    minors = device_node_numbers(root, "nvidia")
    if not (on_pci or minors):
        return None
    paths = sorted(root.glob("proc/driver/nvidia/gpus/*/information"))
    infos = [dict(re.findall(r"^(.+?):\s*(.*)$", read(path), re.MULTILINE)) for path in paths]
    by_minor = {info.get("Device Minor"): info for info in infos}
    # CUDA numbers the GPUs that it can open from 0. The order is the PCI bus's, since placement.py sets
    # CUDA_DEVICE_ORDER.
    order = [str(m) for m in by_minor if str(m) in map(str, minors)] or list(map(str, minors))
    uuids = [by_minor.get(minor, {}).get("GPU UUID", "") for minor in order]
    present = [
        Device(str(i), uuid or f"nvidia{m}") for i, (m, uuid) in enumerate(zip(order, uuids, strict=True))
    ]
    devices, problems = filter_visible("cuda", present, variables, uuids)
    if not minors:
        fix = "Install the NVIDIA driver, or start the container with --gpus."
        problems = _missing_node_problems(
            "cuda", pluralize(on_pci, "NVIDIA GPU"), "/dev/nvidiaN", fix, variables
        )
    model = infos[0].get("Model", "") if infos else ""
    return Accelerators("cuda", model or "NVIDIA GPU", on_pci, len(minors), devices, problems=problems)


def detect_ascend(root: Path, variables: Mapping[str, str]) -> Accelerators | None:
    # Class 12 is a processing accelerator; the same vendor also makes network cards.
    on_pci = sum(read(path / "class").startswith("0x12") for path in pci_devices(root, "0x19e5"))
    numbers = device_node_numbers(root, "davinci")
    if not (on_pci or numbers):
        return None
    present = [Device(str(index), f"davinci{number}") for index, number in enumerate(numbers)]
    devices, problems = filter_visible("npu", present, variables)
    if not numbers:
        fix = "Install the Ascend driver, or pass the nodes to the container with --device."
        problems = _missing_node_problems(
            "npu", pluralize(on_pci, "Ascend NPU"), "/dev/davinciN", fix, variables
        )
    return Accelerators("npu", "Ascend NPU", on_pci, len(numbers), devices, problems=problems)


def _missing_node_problems(
    kind: DeviceKind, found: str, node: str, fix: str, variables: Mapping[str, str]
) -> tuple[str, ...]:
    hidden = variables.get(VISIBLE_DEVICES_VARIABLES[kind], "all").strip().lower() in _HIDE_ALL
    return () if hidden else (f"PCI has {found}, but there is no {node}. {fix}",)
