"""For the status: groups that are not used, and whatever makes one model name give different answers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from kvbaton.common.model.fingerprint import PROTOCOL, protocol_mismatch
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.router.workers.group import WorkerGroup

LISTED_GROUPS = 3


def group_problems(groups: Sequence[WorkerGroup]) -> Iterator[str]:
    for group in [group for group in groups if group.problem][:LISTED_GROUPS]:
        yield f"{group.info.id} is not used. {group.problem}"
    usable, adapters = [group for group in groups if not group.problem], defaultdict[str, set[str]](set)
    if len(weights := sorted({group.weights_digests[""] for group in usable})) > 1:
        yield f"The groups have different weights or quantization: {', '.join(weights)}."
    for group in usable:
        for name, digest in group.info.adapters.items():
            adapters[name].add(digest)
    for name, digests in sorted(adapters.items()):
        if len(digests) > 1:
            yield f"The groups have {len(digests)} different adapters with the name {name}."


def unused_group_problems(disputed: Collection[str], ignored: Sequence[GroupInfo]) -> Iterator[str]:
    """Of the groups in Redis that the router does not connect to. `ignored` lack its token's signature."""
    if disputed:
        yield f"{min(disputed)} is not used, as it may be another mesh's. Give each mesh a --mesh-name."
    for group in [group for group in ignored if group.fingerprint.get("protocol") != PROTOCOL][
        :LISTED_GROUPS
    ]:
        yield f"{group.id} is not used. {protocol_mismatch(group.fingerprint)}"


def router_problems(routers: Sequence[RouterStatus]) -> Iterator[str]:
    if len({router.prompt_digest for router in routers}) > 1:
        yield "The routers differ in their tokenizer, chat template or sampling defaults."
    if not set.intersection(*(set(router.model_ids) for router in routers)) and len(routers) > 1:
        yield "The routers were started with different weights as their MODEL."
