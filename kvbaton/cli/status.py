"""`kvbaton status`."""

import time
from typing import Any

from kvbaton.cli.table import print_table
from kvbaton.common.cache_sources import CACHE_SOURCES

SHOWN_EVENTS = 10  # and the last loss, if that is older


def print_status(status: dict[str, Any]) -> None:
    state = "not ready" if not status["ready"] else "degraded" if status["problems"] else "ready"
    print(
        f"{status['model']} is {state}. Up to {status['max_model_len']:,} tokens. Redis: {status['redis']}."
    )
    print(*status["problems"], "", sep="\n")
    print_table(
        ["group", "state", "address", "device", "TP x PP", "running", "waiting", "KV blocks", "KV received"],
        [
            [
                g["id"],
                g["state"],
                g["address"],
                f"{g['device']} ({g['kernels']})",
                f"{g['tp']} x {g['pp']}",
                g["running"],
                g["waiting"],
                f"{g['kv_blocks_in_use']:,} of {g['kv_blocks_total']:,}",
                f"{g['kv_bytes_received'] / 1e6:,.1f} MB",
            ]
            for g in status["groups"]
        ],
    )
    for g in status["groups"]:
        if drafted := g["drafted_tokens"]:
            print(f"{g['id']} has accepted {g['accepted_tokens'] / drafted:.0%} of {drafted:,} draft tokens.")
    hits = {source: sum(g[f"{source}_hit_tokens"] for g in status["groups"]) for source in CACHE_SOURCES}
    if any(hits.values()):
        print(
            "Cache hits, in tokens: {pool:,} in own pools, {peer:,} at peers, {disk:,} on disk.".format(
                **hits
            )
        )
    print()
    columns = ["id", "address", "running", "queued"]
    print_table(["router", *columns[1:]], [[r[column] for column in columns] for r in status["routers"]])
    for role in ("prefill", "decode"):
        if status[role]["wanted"] != status[role]["ready"]:
            print(f"The load calls for a {role} pool of {status[role]['wanted']}.")
    for group in status["groups"]:
        if group["problem"]:
            print(f"{group['id']}: {group['problem']}")
    if status["events"]:
        print()
        _print_events(status["events"])


def _print_events(events: list[dict[str, Any]]) -> None:
    shown = events[-SHOWN_EVENTS:]
    last_loss = [event for event in events if event["kind"] == "loss"][-1:]
    print_table(
        ["time", "event", "what happened"],
        [
            [time.strftime("%b %d %H:%M:%S", time.localtime(event["time"])), event["kind"], event["message"]]
            for event in [loss for loss in last_loss if loss not in shown] + shown
        ],
    )
