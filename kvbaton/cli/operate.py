"""The commands that change a running mesh."""

import os
import time
from typing import Annotated, Any

import typer

from kvbaton.cli.options import client_of, with_settings
from kvbaton.client.blocking import Client
from kvbaton.common.errors import KvbatonError
from kvbaton.common.settings import AdminSettings

Wait = Annotated[bool, typer.Option(help="Return only once the mesh has got there.")]


@with_settings(AdminSettings)
def drain(
    settings: AdminSettings, group: Annotated[str, typer.Argument(help="An id from `kvbaton status`.")]
) -> None:
    """Have a group pass its streams to other groups and exit."""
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
    """Grow or shrink the pools of a running `kvbaton serve`. With no size, follow the last change."""
    with client_of(settings, settings.admin_key) as client:
        _follow(client, client.scale(prefill, decode), wait)


@with_settings(AdminSettings)
def update(
    settings: AdminSettings,
    model: Annotated[str, typer.Argument(help="A hub name, or a folder on the host of `serve`.")],
    wait: Wait = True,
) -> None:
    """Move a running `kvbaton serve` to other weights, a group at a time."""
    with client_of(settings, settings.admin_key) as client:
        _follow(client, client.update(os.path.abspath(model) if os.path.isdir(model) else model), wait)


def _follow(client: Client, rollout: dict[str, Any], wait: bool) -> None:
    goal = "{prefill} prefill and {decode} decode groups of {model}"
    if not rollout["done"]:
        print(f"Going to {goal.format_map(rollout)}.", flush=True)
    while wait and not rollout["done"]:  # `serve` bounds each start and each drain
        time.sleep(0.25)
        rollout = client.scale()
    if rollout["problem"]:
        raise KvbatonError(f"{rollout['problem']} The goal is {goal.format_map(rollout)} again.")
    if rollout["done"]:
        print(f"The mesh has {goal.format_map(rollout)}.")
