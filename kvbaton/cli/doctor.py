"""`kvbaton doctor`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.cli.options import parse
from kvbaton.common.settings import WorkerSettings

OptionalStr = str | None


def doctor(
    model: Annotated[
        OptionalStr, typer.Argument(help="Also say whether one group of this model fits, and where.")
    ] = None,
    tp: Annotated[
        OptionalStr, typer.Option("--tp", "--tensor-parallel-size", metavar="N", help="Ranks in each stage.")
    ] = None,
    pp: Annotated[
        OptionalStr, typer.Option("--pp", "--pipeline-parallel-size", metavar="N", help="Pipeline stages.")
    ] = None,
    expert_parallel: Annotated[
        bool | None,
        typer.Option("--expert-parallel", "--enable-expert-parallel", help="Ranks hold whole experts."),
    ] = None,
    model_impl: Annotated[OptionalStr, typer.Option(help="auto, native or transformers.")] = None,
    device: Annotated[OptionalStr, typer.Option(help="auto, cpu, cuda, xla or npu.")] = None,
    dtype: Annotated[OptionalStr, typer.Option(help="Type of the weights.")] = None,
    ray_address: Annotated[OptionalStr, typer.Option(help="Inspect each node of this Ray cluster.")] = None,
    root: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, resolve_path=True, help="Read sys/ and dev/ under this folder."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Report the hardware of this host or a Ray cluster, any problems, and how to fix them."""
    from kvbaton.launch.doctor import diagnose

    layout = {"tp": tp, "pp": pp, "expert_parallel": expert_parallel}
    others = {"model_impl": model_impl, "device": device, "dtype": dtype, "ray_address": ray_address}
    report = diagnose(parse(WorkerSettings, {"model": model or "", **layout, **others}), root)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    raise typer.Exit(bool(report["problems"]))


def _print_report(report: dict[str, Any]) -> None:
    from kvbaton.cli.table import print_table

    for node in report["nodes"]:
        cpu, accelerators = node["cpu"], node["accelerators"]
        sets = ", ".join(cpu["instruction_sets"]) or "no vector extensions"
        print(f"{node['name']}\n  CPU     {cpu['model']} ({sets})")
        cores = f"cores: {len(cpu['cores'])}, within limits: {cpu['threads']}"
        print(f"          {cores}, NUMA nodes: {cpu['numa_nodes']}")
        print(f"  memory  {cpu['memory'] / 2**30:.1f} GiB free")
        if accelerators:
            counts = f"on PCI: {accelerators['on_pci']}, device nodes: {accelerators['device_nodes']}"
            print(
                f"  {accelerators['kind']:<7} {accelerators['model']}; {counts}, "
                f"usable: {len(accelerators['devices'])}"
            )
        if accelerators and (tpu := accelerators["tpu"]):
            size = (
                f"{tpu['type']}; hosts: {tpu['hosts']}"
                if tpu["type"]
                else "unknown (no TPU_ACCELERATOR_TYPE)"
            )
            print(f"          slice: {size}; megacore: {'yes' if tpu['megacore'] else 'no'}")
    print(f"\nDevice: {report['device']}, {report['count']} usable.")
    if model := report["model"]:
        weights = (f"{name} {size / 2**30:,.2f} GiB" for name, size in model["weight_bytes"].items())
        kv = (f"{name} {size / 2**10:,.1f} KiB" for name, size in model["kv_bytes_per_token"].items())
        size = f"{model['parameters'] / 1e6:,.0f}M parameters, stored as {model['stored_as']}"
        print(f"The model is supported: {model['family']}, {size}.")
        print(f"  weights by --quantization:  {', '.join(weights)}")
        print(f"  a token's KV by --kv-dtype: {', '.join(kv)}")
        if state := model["state_bytes"]:
            blocks = f", in {report['plan']['state_blocks']:,} KV blocks" if report["plan"] else ""
            print(f"  a sequence's state:         {state / 2**20:,.2f} MiB{blocks}")
    if plan := report["plan"]:
        print(f"{plan['summary']}\n")
        columns = ["rank", "stage", "node", "device", "local rank", "layers", "heads", "KV heads"]
        columns += ["experts"] * any(rank["experts"] for rank in plan["ranks"])
        print_table(columns, [[rank[c.lower().replace(" ", "_")] for c in columns] for rank in plan["ranks"]])
    for label, lines in (("Note", report["notes"]), ("Problem", report["problems"])):
        print(*(f"\n{label}: {line}" for line in lines), sep="", end="\n" if lines else "")
    if not report["problems"]:
        print("\nNo problems found.")
