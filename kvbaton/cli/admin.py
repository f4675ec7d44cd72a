"""The commands that change a running mesh."""

import os
import time
from typing import Annotated, Any

import typer

from kvbaton.cli.options import client_of, with_settings
from kvbaton.client.blocking import Client
from kvbaton.client.resumable import RETRY_SECONDS
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.settings import AdminSettings

Wait = Annotated[bool, typer.Option(help="Wait until the change is complete.")]


@with_settings(AdminSettings)
def drain(
    settings: AdminSettings, group: Annotated[str, typer.Argument(help="An id from `kvbaton status`.")]
) -> None:
    """Make a group move its running requests to other groups, and exit."""
    with client_of(settings, settings.admin_key) as client:
        client.drain(group)
    print(f"{group} is draining.")


@with_settings(AdminSettings)
def scale(
    settings: AdminSettings,
    prefill: Annotated[int | None, typer.Option(help="Prefill groups.")] = None,
    decode: Annotated[int | None, typer.Option(help="Decode groups.")] = None,
    wait: Wait = True,
) -> None:
    """Resize the pools of a running `kvbaton serve`. With no size, report on the latest change."""
    with client_of(settings, settings.admin_key) as client:
        _report_rollout(client, client.scale(prefill, decode), wait)


@with_settings(AdminSettings)
def update(
    settings: AdminSettings,
    model: Annotated[str, typer.Argument(help="A hub name, or a folder on the host of `serve`.")],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the hub. Default: main.")
    ] = None,
    wait: Wait = True,
) -> None:
    """Roll a running `kvbaton serve` over to other weights, one group at a time."""
    with client_of(settings, settings.admin_key) as client:
        model = os.path.abspath(model) if os.path.isdir(model) else model
        rollout = _report_rollout(client, client.update(model, revision), wait)
    if rollout["unchanged"]:
        print("Nothing has changed: the mesh was serving these weights already.")


def _report_rollout(client: Client, rollout: dict[str, Any], wait: bool) -> dict[str, Any]:
    if not (rollout["done"] or (wait and rollout["unchanged"])):
        print(f"Going to {_describe(rollout)}.", flush=True)
    while wait and not rollout["done"]:  # no timeout is needed: `serve` has one for each start and drain
        time.sleep(0.25)
        rollout = _poll(client)
    if rollout["problem"]:
        raise KvbatonError(f"{rollout['problem']} The goal is {_describe(rollout)} again.")
    if rollout["done"]:
        print(f"The mesh has {_describe(rollout)}.")
    return rollout


def _describe(rollout: dict[str, Any]) -> str:
    commit = " at commit {commit}" if rollout["commit"] else ""
    return ("{prefill} prefill and {decode} decode groups of {model}" + commit).format_map(rollout)


def _poll(client: Client) -> dict[str, Any]:
    """The change goes on if a router dies, so this waits for `serve` to start that router again."""
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            return client.scale()
        except KvbatonError as error:
            if error.code is not Code.UNAVAILABLE or time.monotonic() > deadline:
                raise
            time.sleep(0.25)
