"""Builds fake /sys, /proc and /dev trees for device detection to read."""

from kvbaton.engine.devices.detect import detect
from kvbaton.engine.devices.hardware import Node

TPU_IDS = {"v2": 0x27, "v3": 0x27, "v4": 0x5E, "v5litepod": 0x63, "v5p": 0x62, "v6e": 0x6F, "tpu7x": 0x76}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def pci(root, address, group=None, **fields):
    folder = tree(root / "sys/bus/pci/devices" / address, {name.strip("_"): v for name, v in fields.items()})
    if group is not None:
        (folder / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")


def tpu_host(root, generation, chips, nodes=None):
    """Also adds a network card of the same vendor, and device nodes that are not TPU chips."""
    pci(root, "0000:00:01.0", 1, vendor="0x1ae0", device="0x0042")
    tree(root, {"dev/vfio/vfio": "", "dev/vfio/1": "", "dev/accel/accel0": ""})
    functions = 2 if generation == "tpu7x" else 1
    for index in range(chips * functions):
        chip, function = divmod(index, functions)
        ids = {
            "device": f"{TPU_IDS[generation]:#06x}",
            "subsystem_device": "0x004e" if generation == "v2" else "0x004f",
        }
        pci(root, f"0000:{chip + 4:02x}:00.{function}", 10 + index, vendor="0x1ae0", **ids)
        if nodes is None or chip < nodes:
            tree(
                root,
                {f"dev/accel{chip}" if generation in ("v2", "v3", "v4") else f"dev/vfio/{10 + index}": ""},
            )
    return root


def cuda_host(root, gpus, minors=None):
    tree(root, {"dev/nvidiactl": "", "dev/nvidia-uvm": "", "dev/nvidia-caps/nvidia-cap1": ""})
    for gpu in range(gpus):
        pci(root, f"0000:{gpu + 4:02x}:00.0", vendor="0x10de", class_="0x030200")
        pci(root, f"0000:{gpu + 4:02x}:00.1", vendor="0x10de", class_="0x040300")
        info = f"Model: \t\t NVIDIA H100\nGPU UUID: \t GPU-{gpu}abc\nDevice Minor: \t {gpu}"
        tree(root, {f"proc/driver/nvidia/gpus/0000:{gpu + 4:02x}:00.0/information": info})
    return tree(root, {f"dev/nvidia{minor}": "" for minor in (range(gpus) if minors is None else minors)})


def tpu_slice(root, type, hosts, chips=4, nodes=None, name="slice"):
    """Ray nodes that list no TPU resource. Their addresses and ids sort in reverse order of worker id."""
    result = []
    for worker in range(hosts):
        variables = {"TPU_ACCELERATOR_TYPE": type, "TPU_WORKER_ID": str(worker)}
        hardware = detect(
            tpu_host(root / f"{name}{worker}", type.split("-")[0], chips, nodes), None, variables
        )
        result.append(
            Node(f"{99 - worker}{name}", f"192.0.2.{99 - worker}", hardware, {"CPU": 8}, slice_label=name)
        )
    return result
