"""Detects a host's hardware from its files and environment variables."""

import os
import platform
import socket
from collections.abc import Mapping
from pathlib import Path

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.devices import host
from kvbaton.engine.devices.gpu_npu import VISIBLE_DEVICES_VARIABLES, detect_ascend, detect_cuda
from kvbaton.engine.devices.hardware import CpuInfo, Hardware, Node
from kvbaton.engine.devices.tpu import detect_tpu

INSTRUCTION_SETS = (
    "avx2",
    "avx512f",
    "avx512_bf16",
    "avx512_vnni",
    "amx_bf16",
    "asimd",
    "asimddp",
    "sve",
    "bf16",
)
_BOOT_ID = "proc/sys/kernel/random/boot_id"


def detect(
    root: Path | None = None, cores: str | None = None, variables: Mapping[str, str] = os.environ
) -> Hardware:
    """Reads sys/ and dev/ under `root`, which defaults to KVBATON_ROOT and then to /."""
    root = root or Path(variables.get("KVBATON_ROOT") or "/")
    found = [
        each for detector in (detect_tpu, detect_cuda, detect_ascend) if (each := detector(root, variables))
    ]
    cpu = _cpu(root if (root / "proc/meminfo").is_file() else host.ROOT, cores)
    accelerators = max(found, key=lambda a: len(a.devices), default=None)
    return Hardware(
        host_id(root), socket.gethostname(), cpu, accelerators, variables.get("PJRT_DEVICE") == "CPU"
    )


def host_id(root: Path = host.ROOT) -> str:
    """Identifies a machine by its boot id, which is the same in every container on it."""
    return host.read(root / _BOOT_ID) or f"{host.read(host.ROOT / _BOOT_ID)}{root}"


def this_host(root: Path | None = None, cores: str | None = None, devices: str | None = None) -> Node:
    variables = {
        **os.environ,
        **(dict.fromkeys(VISIBLE_DEVICES_VARIABLES.values(), devices) if devices else {}),
    }
    hardware = detect(root, cores, variables)
    if devices and hardware.kind == "cpu":
        raise KvbatonError(
            f"--devices {devices} names no accelerator of this host. See `kvbaton doctor`, or leave it out."
        )
    return Node("local", "127.0.0.1", hardware)


def _cpu(root: Path, wanted: str | None) -> CpuInfo:
    node_of = host.numa_node_of_cpus(root)
    cores = sorted(host.usable_cores(root, host.allowed_cores(wanted)), key=lambda core: node_of[core])
    flags = host.cpu_flags(root)
    return CpuInfo(
        model=host.cpu_field("model name", root) or platform.machine(),
        instruction_sets=tuple(name for name in INSTRUCTION_SETS if name in flags),
        cores=tuple(cores),
        numa_nodes=len({node_of[core] for core in cores}),
        threads=host.thread_budget(len(cores), root),
        memory=host.available_memory(root),
    )
