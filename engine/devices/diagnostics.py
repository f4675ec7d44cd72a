"""For `kvbaton doctor`: compares the nodes' detected hardware with each other and with Ray's resources."""

from collections import Counter
from collections.abc import Sequence

from kvbaton.engine.devices.hardware import DEVICE_NOUNS, RAY_RESOURCES, DeviceKind, Node, pluralize


def usable_count(nodes: Sequence[Node], kind: DeviceKind) -> int:
    """The number of devices, or of threads for "cpu". What two Ray nodes on one host share counts once."""
    if kind == "cpu":
        return sum({node.hardware.host_id: node.hardware.cpu.threads for node in nodes}.values())
    return len(
        {(node.hardware.host_id, device.id) for node in nodes for device in node.hardware.devices(kind)}
    )


def problems(nodes: Sequence[Node]) -> list[str]:
    found = ((node, node.hardware.accelerators) for node in nodes)
    return [
        f"{node}: {problem}"
        for node, accelerators in found
        if accelerators
        for problem in accelerators.problems
    ]


def notes(nodes: Sequence[Node]) -> list[str]:
    """Findings that are unusual, but do not stop a group from starting."""
    lines = []
    for node in nodes:
        if (accelerators := node.hardware.accelerators) and node.resources is not None:
            resource = RAY_RESOURCES[accelerators.kind]
            if (listed := node.resources.get(resource, 0)) != len(accelerators.devices):
                lines.append(
                    f"{node} has {pluralize(accelerators.on_pci, DEVICE_NOUNS[accelerators.kind])} "
                    f"on PCI and {pluralize(accelerators.device_nodes, 'device node')}, "
                    f"and Ray lists {listed:g} {resource}. kvbaton goes by the device nodes."
                )
    joins = Counter(node.hardware.host_id for node in nodes)
    names = {node.hardware.host_id: node.hardware.hostname for node in nodes}
    template = "has joined Ray {} times. Each of its devices is still used once."
    return lines + [f"{names[host]} {template.format(count)}" for host, count in joins.items() if count > 1]
