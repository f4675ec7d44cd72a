"""Prints a plan as a table."""

import math
from typing import Any

from kvbaton.cli.table import print_table

SOURCES = {
    "host": "measured on this host",
    "mesh": "measured on the running mesh",
    "estimate": "an ESTIMATE from published figures",
}


def print_plan(report: dict[str, Any]) -> None:
    costs, workload, targets = report["costs"], report["workload"], report["targets"]
    on_cpus, rate, best = report["device"] == "cpu", workload["rate"], report["layouts"][0]
    units = "cores" if on_cpus else "devices"
    print(f"\nCosts:    {SOURCES[costs['source']]}: {costs['hardware']}")
    print(
        f"Budget:   {report['budget']:,} {units}; a rank moves KV at {costs['kv_bandwidth'] / 1e9:.3g} GB/s"
    )
    print(
        "Requests: {prompt_tokens:,.0f} tokens in and {output_tokens:,.0f} out, on average".format(**workload)
    )
    print(f"Targets:  {targets['ttft']:g} s to the first token and {targets['tpot']:g} s a token, for 90%\n")
    header = ["prefill+decode", "goodput, requests/s", "first token, ms", "a token, ms", "longest pause, ms"]
    print_table([*header, "memory, GiB", "limited by"], map(_row, report["layouts"]))
    where = f"{_number(rate)} requests/s" if rate else "each layout's goodput"
    print(f"\nTimes are p50 / p90 / p99, at {where}.", end=" ")
    print(f"Memory is the weights and the most KV in use, {'in all' if on_cpus else 'on a device'}.")
    if not best["goodput"]:
        step = 1000 * min(each["lone_step"] for each in report["layouts"])
        print(f"No layout meets the targets at any rate. A lone stream takes {_number(step)} ms a token.")
        print("Raise --ttft-target, --tpot-target or --budget, or use --quantization.")
        return
    if rate and rate > best["goodput"]:
        needed = math.ceil(report["budget"] * rate / best["goodput"])
        print(f"No layout serves {_number(rate)} requests/s on target. That takes about {needed:,} {units}.")
    if best["routers"] > 1:
        print("Several routers are needed. Give each its own gateway: see docs/deploying.md.")
    if best["meshes"] > 1:
        print(f"One mesh's routers cannot follow so many groups. Run {best['meshes']} meshes, each with:")
    print(f"\n  {best['command']}")


def _row(layout: dict[str, Any]) -> list[str]:
    times = (
        " / ".join(_number(1000 * seconds) for seconds in layout.get(name, {}).values()) or "-"
        for name in ("ttft", "tpot", "longest_pause")
    )
    memory = f"{layout['memory_bytes'] / 2**30:.1f}"
    return [layout["layout"], _number(layout["goodput"]), *times, memory, layout["limit"]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.3g}"
