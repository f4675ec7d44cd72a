"""The only module that calls Ray. Ray starts and supervises ranks; steps and KV never pass through it."""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import uvloop
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.parent_death import set_parent_death_signal
from kvbaton.common.service import announce_ready, log, set_up_logging
from kvbaton.common.settings import ServiceSettings, WorkerSettings
from kvbaton.common.watchdog import within
from kvbaton.engine.devices.detect import detect
from kvbaton.engine.devices.hardware import RAY_RESOURCES, Hardware, Node
from kvbaton.engine.devices.placement import RankPlacement, as_if_idle
from kvbaton.engine.distributed.executor import PlanGroupFn, RankProcess
from kvbaton.engine.distributed.install import PACKAGE, describe_install, mismatch
from kvbaton.engine.distributed.rank_server import serve_rank
from kvbaton.engine.planning.group_plan import GroupPlan
from kvbaton.launch.private_ray import NO_USAGE_STATS

NAMESPACE = "kvbaton"  # for actor names; a group claims a device by naming an actor after it
NODE_TIMEOUT_SECONDS = 120  # for a node to start a Python process
# Without these, Ray hides the devices from a task that requests none, and rewrites an actor's TPU bounds.
_KEEP_DEVICE_VARIABLES = {
    f"RAY_EXPERIMENTAL_NOSET_{name}": "1"
    for name in ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", "ASCEND_RT_VISIBLE_DEVICES")
}


def run_head(cpus: int) -> None:
    """The main function of a private cluster's head. On SIGTERM it kills its whole process group."""
    set_parent_death_signal(signal.SIGTERM)
    with chdir(Path.home()):
        context: Any = ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # if it has TPU resources, Ray queries a metadata server
            include_dashboard=False,
            object_store_memory=80 << 20,  # Ray's minimum; the object store is not used
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    # Ray's agents would otherwise keep running for a minute.
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    announce_ready(context.address_info["gcs_address"])
    threading.Event().wait()


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address != "auto":
        name, _, port = address.rpartition(":")
        try:
            # Check the address first, because ray.init would keep retrying for minutes.
            socket.create_connection((name.strip("[]"), int(port)), 10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise KvbatonError(
                f"No Ray cluster answers at {address}: {error}. --ray-address takes the HOST:PORT that "
                "`ray start --head` prints, or auto, on one of the cluster's hosts.",
                Code.UNAVAILABLE,
            ) from None
    os.environ.update(NO_USAGE_STATS)
    stop_handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts the driver's working directory first on every worker's sys.path. Changing to this directory
        # makes the workers import the same kvbaton as this process.
        with chdir(PACKAGE.parent):
            variables = _KEEP_DEVICE_VARIABLES | {"PYTHONSAFEPATH": "1"}
            ray.init(
                address, namespace=NAMESPACE, logging_level=logging.ERROR, runtime_env={"env_vars": variables}
            )
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise KvbatonError(
            f"Could not join Ray at {address}: {_last_line(error)}", Code.UNAVAILABLE
        ) from None
    signal.signal(signal.SIGTERM, stop_handler)
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class ClusterInfo:
    """Each Ray node's hardware and installed versions, by node id, and the nodes that did not answer."""

    hardware: dict[str, Hardware]
    installs: dict[str, dict[str, str]]
    failures: list[str]

    def nodes(self) -> list[Node]:
        """The live nodes, with the resources and devices that are free at this moment."""
        free, actor_names = available_resources_per_node(), set(ray.util.list_named_actors())
        nodes = []
        for entry in ray.nodes():
            if entry["Alive"] and (found := self.hardware.get(id := entry["NodeID"])):
                devices = found.devices(found.kind)
                taken = frozenset(d.id for d in devices if _actor_name(found, d.id) in actor_names)
                label = entry.get("Labels", {}).get("ray.io/tpu-slice-name")
                nodes.append(
                    Node(
                        id,
                        entry["NodeManagerAddress"],
                        found,
                        entry["Resources"],
                        free.get(id, {}),
                        taken,
                        label,
                    )
                )
        return nodes

    def mismatches(self) -> list[str]:
        found = (
            mismatch(str(n), self.installs[n.id], "this process", describe_install()) for n in self.nodes()
        )
        return [line for line in found if line]


def _inspect_this_node(root: Path | None, cores: str | None) -> tuple[Hardware, dict[str, str]]:
    return detect(root, cores), describe_install()


async def inspect_cluster(root: Path | None = None, cores: str | None = None) -> ClusterInfo:
    result = ClusterInfo({}, {}, [])

    async def inspect_node(id: str, name: str) -> None:
        strategy = NodeAffinitySchedulingStrategy(id, soft=False)
        task: Any = ray.remote(_inspect_this_node).options(
            num_cpus=0, max_retries=0, scheduling_strategy=strategy
        )
        try:
            result.hardware[id], result.installs[id] = await within(
                NODE_TIMEOUT_SECONDS, task.remote(root, cores)
            )
        except (ray.exceptions.RayError, TimeoutError) as error:
            cause = _last_line(error) or f"no answer in {NODE_TIMEOUT_SECONDS} s"
            result.failures.append(f"node {id[:8]} ({name}) cannot run kvbaton: {cause}. Install it there.")

    await asyncio.gather(
        *(inspect_node(n["NodeID"], n["NodeManagerAddress"]) for n in ray.nodes() if n["Alive"])
    )
    return result


@asynccontextmanager
async def rank_actors(
    settings: WorkerSettings, plan: PlanGroupFn
) -> AsyncIterator[tuple[GroupPlan, list[RankProcess]]]:
    """Plans the group, reserves its resources and starts an actor for each rank.

    It raises at once if the group would not fit even an idle cluster. Otherwise it plans again until
    --start-timeout, because other groups may be taking or freeing resources.
    """
    found = await inspect_cluster(cores=settings.cores)
    if not found.hardware:
        raise KvbatonError(found.failures[0])
    for failure in found.failures:
        log.warning(failure)
    plan(as_if_idle(found.nodes()))
    deadline = time.monotonic() + settings.start_timeout
    while True:
        async with AsyncExitStack() as stack:
            try:
                group_plan = plan(found.nodes())
                actors = await _reserve(group_plan, stack)
            except KvbatonError as error:
                if time.monotonic() > deadline:
                    waited = f"Waited {settings.start_timeout:g} s (--start-timeout) for room."
                    raise KvbatonError(f"{waited} {error.message}", Code.RESOURCE_EXHAUSTED) from None
            else:
                starts = (_start(*pair, settings) for pair in zip(actors, group_plan.placements, strict=True))
                yield group_plan, await asyncio.gather(*starts)
                return
        await asyncio.sleep(0.5)


async def _reserve(group_plan: GroupPlan, stack: AsyncExitStack) -> list[Any]:
    """Creates a placement group with a bundle on each rank's node, and an actor in each bundle."""
    placements = group_plan.placements
    resource = RAY_RESOURCES[group_plan.sized_for]
    bundles = [_bundle(placement, resource, placements) for placement in placements]
    group = placement_group(
        bundles, bundle_label_selector=[{"ray.io/node-id": placement.node.id} for placement in placements]
    )
    stack.callback(remove_placement_group, group)
    if not await asyncio.to_thread(group.wait, 3):
        wanted = sum(bundle.get(resource, 0) for bundle in bundles)
        free = ray.available_resources().get(resource, 0)
        raise KvbatonError(
            f"Ray did not grant {wanted:g} {resource}; it has {free:g} free.", Code.RESOURCE_EXHAUSTED
        )
    actors = []
    for index, placement in enumerate(placements):
        # Ray may not list a device, or may list it twice. So a unique actor name is the lock on a device.
        name = _actor_name(placement.node.hardware, placement.device.id) if placement.device else None
        strategy = PlacementGroupSchedulingStrategy(group, index)
        try:
            actors.append(_RankActor.options(name=name, scheduling_strategy=strategy).remote())  # type: ignore[attr-defined]
        except ValueError:
            raise KvbatonError(
                f"Another group has taken a device of {placement.node}.", Code.RESOURCE_EXHAUSTED
            ) from None
        stack.callback(ray.kill, actors[-1])
    return actors


def _bundle(placement: RankPlacement, resource: str, placements: Sequence[RankPlacement]) -> dict[str, float]:
    if placement.device is None:
        return {resource: placement.share.threads}
    listed = placement.node.free.get(resource, 0) >= sum(other.node is placement.node for other in placements)
    return {resource: 1} if listed else {"memory": 1 << 20}  # a bundle may not be empty


def _actor_name(hardware: Hardware, device_id: str) -> str:
    return f"{hardware.host_id} {device_id}"


async def _start(actor: Any, placement: RankPlacement, settings: WorkerSettings) -> RankProcess:
    async def ended(running: Any) -> str:
        try:
            await running
        except ray.exceptions.RayError as error:
            return f"died; Ray says: {str(error).strip().splitlines()[-1].partition('. ')[0]}"
        return "exited"

    settings.check_internal_exposure(placement.node.address)
    rank_settings = ServiceSettings.without_env(
        **settings.subset(ServiceSettings) | {"host": placement.node.address}
    )
    try:
        address = await within(NODE_TIMEOUT_SECONDS, actor.start.remote(rank_settings.model_dump_json()))
    except (ray.exceptions.RayError, TimeoutError) as error:
        cause = _last_line(error) or f"no answer in {NODE_TIMEOUT_SECONDS} s"
        raise KvbatonError(f"A rank did not start on {placement.node}: {cause}", Code.UNAVAILABLE) from None
    return RankProcess(address, placement.node.address, partial(ended, actor.wait.remote()))


@ray.remote(num_cpus=0)
class _RankActor:
    def start(self, settings_json: str) -> str:
        settings, address = ServiceSettings.from_json(settings_json), Future[str]()
        set_up_logging("rank", settings.log_level, settings.log_format)
        threading.Thread(target=uvloop.run, args=[serve_rank(settings, address.set_result)]).start()
        return address.result()

    def wait(self) -> None:
        """Never returns. The call fails when the process dies, which is how the group finds out."""
        threading.Event().wait()


def _last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2].rstrip(".")
