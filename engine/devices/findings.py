"""Compares what the nodes found with each other and with what Ray lists."""

from collections import Counter
from collections.abc import Sequence

from kvbaton.engine.devices.hardware import NOUNS, RAY_RESOURCES, Kind, Node, counted


def usable_count(nodes: Sequence[Node], kind: Kind) -> int:
    """Devices, or on CPUs threads. What two nodes of one host both see counts once."""
    if kind == "cpu":
        return sum({node.hardware.host_id: node.hardware.cpu.threads for node in nodes}.values())
    return len(
        {(node.hardware.host_id, device.id) for node in nodes for device in node.hardware.devices(kind)}
    )


def problems(nodes: Sequence[Node]) -> list[str]:
    found = ((node, node.hardware.accelerators) for node in nodes)
    return [f"{node}: {problem}" for node, cards in found if cards for problem in cards.problems]


def notes(nodes: Sequence[Node]) -> list[str]:
    """What is odd, but does not stop a group."""
    lines = []
    for node in nodes:
        if (cards := node.hardware.accelerators) and node.resources is not None:
            resource = RAY_RESOURCES[cards.kind]
            if (listed := node.resources.get(resource, 0)) != len(cards.devices):
                lines.append(
                    f"{node} has {counted(cards.on_pci, NOUNS[cards.kind])} on PCI and "
                    f"{counted(cards.device_nodes, 'device node')}, and Ray lists {listed:g} {resource}. "
                    "kvbaton goes by the device nodes."
                )
    joins = Counter(node.hardware.host_id for node in nodes)
    names = {node.hardware.host_id: node.hardware.hostname for node in nodes}
    twice = "has joined Ray {} times. Each of its devices is still used once."
    return lines + [f"{names[host]} {twice.format(count)}" for host, count in joins.items() if count > 1]
