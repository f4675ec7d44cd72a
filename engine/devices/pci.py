"""The devices on a host's PCI bus."""

from pathlib import Path

from kvbaton.engine.devices.host import read


def pci_devices(root: Path, vendor: str) -> list[Path]:
    """The sysfs folders of this vendor's devices, in bus order."""
    return [path for path in sorted(root.glob("sys/bus/pci/devices/*")) if read(path / "vendor") == vendor]


def device_node_numbers(root: Path, prefix: str) -> list[int]:
    """Each N for which dev/<prefix>N is a device node."""
    suffixes = (path.name.removeprefix(prefix) for path in root.glob(f"dev/{prefix}*") if not path.is_dir())
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
