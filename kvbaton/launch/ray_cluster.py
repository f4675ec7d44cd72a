"""All that talks to Ray. Ray starts and supervises ranks; steps and KV never pass through it."""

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
from kvbaton.common.service import announce_ready, log, set_up_logging
from kvbaton.common.settings import ServiceSettings, WorkerSettings
from kvbaton.common.watchdog import within
from kvbaton.engine.devices.detect import detect
from kvbaton.engine.devices.hardware import RAY_RESOURCES, Hardware, Node
from kvbaton.engine.devices.placement import RankPlacement, as_if_idle
from kvbaton.engine.distributed.executor import Planner, RankProcess
from kvbaton.engine.distributed.install import PACKAGE, describe_install, mismatch
from kvbaton.engine.distributed.rank_server import serve_rank
from kvbaton.engine.planning.group_plan import GroupPlan
from kvbaton.launch.parent_death import on_parents_death
from kvbaton.launch.private_ray import NO_REPORTS

NAMESPACE = "kvbaton"  # of the actors' names, by which groups claim devices
ANSWER_SECONDS = 120  # for a node to start a Python process
# Ray would hide devices from a task that asks for none, and rewrite the TPU's bounds in an actor.
_HANDS_OFF = {
    f"RAY_EXPERIMENTAL_NOSET_{name}": "1"
    for name in ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", "ASCEND_RT_VISIBLE_DEVICES")
}


def run_head(cpus: int) -> None:
    """The process of a private cluster. It leads a process group, which it takes with it."""
    on_parents_death(signal.SIGTERM)
    with chdir(Path.home()):
        context: Any = ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # a node with that resource asks a metadata server about it
            include_dashboard=False,
            object_store_memory=80 << 20,  # the least; nothing is put there
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))  # its agents would linger a minute
    announce_ready(context.address_info["gcs_address"])
    threading.Event().wait()


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address != "auto":
        name, _, port = address.rpartition(":")
        try:
            socket.create_connection((name.strip("[]"), int(port)), 10).close()  # Ray would try for minutes
        except (OSError, ValueError, OverflowError) as error:
            raise KvbatonError(
                f"No Ray cluster answers at {address}: {error}. --ray-address takes the HOST:PORT that "
                "`ray start --head` prints, or auto, on one of the cluster's hosts.",
                Code.UNAVAILABLE,
            ) from None
    os.environ.update(NO_REPORTS)
    stop_handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts the driver's directory first on every worker's path. Let that be this very install.
        with chdir(PACKAGE.parent):
            variables = _HANDS_OFF | {"PYTHONSAFEPATH": "1"}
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
class Survey:
    """What the nodes found, each on itself."""

    hardware: dict[str, Hardware]
    installs: dict[str, dict[str, str]]
    failures: list[str]

    def nodes(self) -> list[Node]:
        """With what is free at this moment."""
        free, claims = available_resources_per_node(), set(ray.util.list_named_actors())
        nodes = []
        for entry in ray.nodes():
            if entry["Alive"] and (found := self.hardware.get(id := entry["NodeID"])):
                devices = found.devices(found.kind)
                taken = frozenset(d.id for d in devices if _claim(found, d.id) in claims)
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


def _look(root: Path | None, cores: str | None) -> tuple[Hardware, dict[str, str]]:
    return detect(root, cores), describe_install()


async def survey(root: Path | None = None, cores: str | None = None) -> Survey:
    result = Survey({}, {}, [])

    async def look_at(id: str, name: str) -> None:
        there = NodeAffinitySchedulingStrategy(id, soft=False)
        task: Any = ray.remote(_look).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        try:
            result.hardware[id], result.installs[id] = await within(ANSWER_SECONDS, task.remote(root, cores))
        except (ray.exceptions.RayError, TimeoutError) as error:
            cause = _last_line(error) or f"no answer in {ANSWER_SECONDS} s"
            result.failures.append(f"node {id[:8]} ({name}) cannot run kvbaton: {cause}. Install it there.")

    await asyncio.gather(*(look_at(n["NodeID"], n["NodeManagerAddress"]) for n in ray.nodes() if n["Alive"]))
    return result


@asynccontextmanager
async def rank_actors(
    settings: WorkerSettings, plan: Planner
) -> AsyncIterator[tuple[GroupPlan, list[RankProcess]]]:
    """Refuses at once what could never fit. Other groups may be starting too, so it may plan again."""
    found = await survey(cores=settings.cores)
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
    """A placement group with a bundle on each seat's node, and an actor in each bundle."""
    placements = group_plan.placements
    resource = RAY_RESOURCES[group_plan.kind if placements[0].device else "cpu"]
    bundles = [_bundle(seat, resource, placements) for seat in placements]
    group = placement_group(
        bundles, bundle_label_selector=[{"ray.io/node-id": seat.node.id} for seat in placements]
    )
    stack.callback(remove_placement_group, group)
    if not await asyncio.to_thread(group.wait, 3):
        wanted = sum(bundle.get(resource, 0) for bundle in bundles)
        free = ray.available_resources().get(resource, 0)
        raise KvbatonError(
            f"Ray did not grant {wanted:g} {resource}; it has {free:g} free.", Code.RESOURCE_EXHAUSTED
        )
    actors = []
    for index, seat in enumerate(placements):
        # Ray's resources may be missing or counted twice, but a name is held by one actor at a time.
        name = _claim(seat.node.hardware, seat.device.id) if seat.device else None
        there = PlacementGroupSchedulingStrategy(group, index)
        try:
            actors.append(_RankActor.options(name=name, scheduling_strategy=there).remote())  # type: ignore[attr-defined]
        except ValueError:
            raise KvbatonError(
                f"Another group has taken a device of {seat.node}.", Code.RESOURCE_EXHAUSTED
            ) from None
        stack.callback(ray.kill, actors[-1])
    return actors


def _bundle(seat: RankPlacement, resource: str, placements: Sequence[RankPlacement]) -> dict[str, float]:
    if seat.device is None:
        return {resource: seat.share.threads}
    listed = seat.node.free.get(resource, 0) >= sum(other.node is seat.node for other in placements)
    return {resource: 1} if listed else {"memory": 1 << 20}  # a bundle may not be empty


def _claim(hardware: Hardware, device_id: str) -> str:
    return f"{hardware.host_id} {device_id}"


async def _start(actor: Any, seat: RankPlacement, settings: WorkerSettings) -> RankProcess:
    async def ended(running: Any) -> str:
        try:
            await running
        except ray.exceptions.RayError as error:
            return f"died; Ray says: {str(error).strip().splitlines()[-1].partition('. ')[0]}"
        return "exited"

    settings.check_internal_exposure(seat.node.address)
    bare = ServiceSettings.exactly(**settings.part(ServiceSettings) | {"host": seat.node.address})
    try:
        address = await within(ANSWER_SECONDS, actor.start.remote(bare.model_dump_json()))
    except (ray.exceptions.RayError, TimeoutError) as error:
        cause = _last_line(error) or f"no answer in {ANSWER_SECONDS} s"
        raise KvbatonError(f"A rank did not start on {seat.node}: {cause}", Code.UNAVAILABLE) from None
    return RankProcess(address, seat.node.address, partial(ended, actor.wait.remote()))


@ray.remote(num_cpus=0)
class _RankActor:
    def start(self, settings_json: str) -> str:
        settings, address = ServiceSettings.from_json(settings_json), Future[str]()
        set_up_logging("rank", settings.log_level)
        threading.Thread(target=uvloop.run, args=[serve_rank(settings, address.set_result)]).start()
        return address.result()

    def wait(self) -> None:
        """Ends only with the process."""
        threading.Event().wait()


def _last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2].rstrip(".")
