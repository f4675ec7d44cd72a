"""`kvbaton status`."""

from typing import Any

from kvbaton.cli.table import print_table


def print_status(status: dict[str, Any]) -> None:
    state = "ready" if status["ready"] else "not ready: it has no decode group"
    print(
        f"{status['model']} is {state}. Up to {status['max_model_len']:,} tokens. Redis: {status['redis']}.\n"
    )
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
    print()
    print_table(
        ["router", "address", "running"], [[r["id"], r["address"], r["running"]] for r in status["routers"]]
    )
    for group in status["groups"]:
        if group["problem"]:
            print(f"{group['id']}: {group['problem']}")
