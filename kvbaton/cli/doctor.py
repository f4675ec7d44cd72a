"""`kvbaton doctor`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.cli.options import parse
from kvbaton.common.settings import WorkerSettings

Text = str | None


def doctor(
    model: Annotated[
        Text, typer.Argument(help="Also say whether one group of this model fits, and where.")
    ] = None,
    tp: Annotated[
        Text, typer.Option("--tp", "--tensor-parallel-size", metavar="N", help="Ranks in a stage.")
    ] = None,
    pp: Annotated[Text, typer.Option("--pp", "--pipeline-parallel-size", metavar="N", help="Stages.")] = None,
    device: Annotated[Text, typer.Option(help="auto, cpu, cuda, xla or npu.")] = None,
    dtype: Annotated[Text, typer.Option(help="Type of the weights.")] = None,
    ray_address: Annotated[Text, typer.Option(help="Examine each node of this Ray cluster.")] = None,
    root: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, resolve_path=True, help="Read sys/ and dev/ here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what this host or a Ray cluster has, what is wrong, and the fix."""
    from kvbaton.launch.doctor import diagnose

    given = {"model": model or "", "tp": tp, "pp": pp, "device": device, "dtype": dtype}
    report = diagnose(parse(WorkerSettings, given | {"ray_address": ray_address}), root)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    raise typer.Exit(bool(report["problems"]))


def _print_report(report: dict[str, Any]) -> None:
    from kvbaton.cli.table import print_table

    for node in report["nodes"]:
        cpu, cards = node["cpu"], node["accelerators"]
        sets = ", ".join(cpu["instruction_sets"]) or "no vector extensions"
        print(f"{node['name']}\n  CPU     {cpu['model']} ({sets})")
        cores = f"cores: {len(cpu['cores'])}, within limits: {cpu['threads']}"
        print(f"          {cores}, NUMA nodes: {cpu['numa_nodes']}")
        print(f"  memory  {cpu['memory'] / 2**30:.1f} GiB free")
        if cards:
            counts = f"on PCI: {cards['on_pci']}, device nodes: {cards['device_nodes']}"
            print(f"  {cards['kind']:<7} {cards['model']}; {counts}, usable: {len(cards['devices'])}")
        if cards and (tpu := cards["tpu"]):
            size = (
                f"{tpu['type']}; hosts: {tpu['hosts']}"
                if tpu["type"]
                else "unknown (no TPU_ACCELERATOR_TYPE)"
            )
            print(f"          slice: {size}; megacore: {'yes' if tpu['megacore'] else 'no'}")
    print(f"\nDevice: {report['device']}, {report['count']} usable.")
    if plan := report["plan"]:
        print(f"{plan['summary']}\n")
        columns = ["rank", "stage", "node", "device", "local rank", "layers", "heads", "KV heads"]
        print_table(columns, [[rank[c.lower().replace(" ", "_")] for c in columns] for rank in plan["ranks"]])
    for label, lines in (("Note", report["notes"]), ("Problem", report["problems"])):
        print(*(f"\n{label}: {line}" for line in lines), sep="", end="\n" if lines else "")
    if not report["problems"]:
        print("\nNo problems found.")
