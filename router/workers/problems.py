"""Finds what makes one model name give different answers, for the status."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvbaton.protos.v1.router_pb2 import RouterStatus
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


def router_problems(routers: Sequence[RouterStatus]) -> Iterator[str]:
    if len({router.prompt_digest for router in routers}) > 1:
        yield "The routers differ in their tokenizer, chat template or sampling defaults."
    if not set.intersection(*(set(router.model_ids) for router in routers)) and len(routers) > 1:
        yield "The routers were started with different weights as their MODEL."
