"""`kvbaton selftest`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kvbaton.cli.options import check_writable, parse
from kvbaton.common.settings import WorkerSettings


def selftest(
    device: Annotated[str | None, typer.Option(help="auto, cpu, cuda, xla or npu.")] = None,
    devices: Annotated[str | None, typer.Option(help="The accelerators to use, such as 2,3.")] = None,
    kernels: Annotated[str | None, typer.Option(help="The CPU kernels to check.")] = None,
    timing: Annotated[bool, typer.Option(help="Also time prefill, decode and a KV transfer.")] = True,
    report_path: Annotated[
        Path, typer.Option("--report", dir_okay=False, help="Write a report for a bug ticket here.")
    ] = Path("kvbaton-selftest.json"),
) -> None:
    """Check and time this host's device. It needs no network, Redis or model."""
    from kvbaton.selftest.run import run_selftest

    settings = parse(WorkerSettings, {"model": "", "device": device, "devices": devices, "kernels": kernels})
    check_writable("--report", report_path)
    report = run_selftest(
        settings, timing, lambda r: print(f"{r.check:<24}{r.status:<9}{r.detail}", flush=True)
    )
    report_path.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    failed = ", ".join(result.check for result in report.failed)
    print(f"\n{f'Failed: {failed}.' if failed else 'No check failed.'} The report is in {report_path}.")
    raise typer.Exit(bool(failed))
