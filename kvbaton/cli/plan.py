"""`kvbaton plan`."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.cli.options import ApiKey, check_writable, with_settings
from kvbaton.common.errors import KvbatonError
from kvbaton.common.settings import ServeSettings

# The settings of `serve` that a plan takes into account, and repeats in its command.
SETTINGS = [
    *("model", "revision", "max_model_len", "ttft_target", "tpot_target", "dtype", "quantization"),
    *("kv_dtype", "max_sequences", "max_batch_tokens", "kv_blocks", "kv_memory_fraction", "model_impl"),
]


def _positive(help: str) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not 1e-4 <= value <= 1e6:
            raise typer.BadParameter("It must be from 0.0001 to 1,000,000.")
        return value

    return typer.Option(help=help, callback=check)


@with_settings(ServeSettings, only=SETTINGS)
def plan(
    settings: ServeSettings,
    rate: Annotated[
        float | None, _positive("Requests/s to serve. Default: the trace's, or as many as possible.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, typer.Option(help="A prompt's tokens, as N or N-M. Default: 128-896.")
    ] = None,
    output_tokens: Annotated[
        str | None, typer.Option(help="An answer's tokens, as N or N-M. Default: 32-160.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Requests in Mooncake's or Azure's format.")] = None,
    budget: Annotated[
        int | None,
        typer.Option(min=1, max=16384, help="Cores or devices to use. Default: all, or 8 with --gpu."),
    ] = None,
    url: Annotated[str | None, typer.Option(help="Measure this running mesh, and not this host.")] = None,
    api_key: ApiKey = None,
    gpu: Annotated[str | None, typer.Option(help="Estimate for a100, h100, h200, l4 or l40s.")] = None,
    gpu_memory: Annotated[float | None, _positive("Or for a GPU with so many GB,")] = None,
    gpu_bandwidth: Annotated[float | None, _positive("so many GB/s to its memory,")] = None,
    gpu_tflops: Annotated[float | None, _positive("and so many dense TFLOP/s in bfloat16.")] = None,
    kv_bandwidth: Annotated[
        float | None, _positive("GB/s at which a rank moves KV. Default: as measured, or TCP's 1.5.")
    ] = None,
    layout: Annotated[
        list[str] | None,
        typer.Option(help="Simulate only this: prefill + decode groups, as 0+2 or 2tp2+1tp4. Repeatable."),
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, help="Layouts to simulate with a prefill pool, and as many without.")
    ] = 2,
    requests: Annotated[int, typer.Option(min=10, max=20_000, help="The least requests in a trial.")] = 200,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the plan here; - is stdout.")
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Write an SVG plot of SLO attainment against rate here.")
    ] = None,
) -> None:
    """Rank the layouts for a workload by predicted goodput, and print the command for the best."""
    from kvbaton.bench.plot import plot
    from kvbaton.cli.plan_output import print_plan
    from kvbaton.common.model.files import ModelFiles
    from kvbaton.planner import inputs
    from kvbaton.planner.datasheets import estimate
    from kvbaton.planner.layouts import MeshLayout
    from kvbaton.planner.measure import measure_host, measure_mesh
    from kvbaton.planner.report import plan_json
    from kvbaton.planner.run import rank_layouts
    from kvbaton.planner.scenario import Scenario

    check_writable("--json", json_path)
    check_writable("--plot", plot_path)
    layouts = [MeshLayout.parse(each) for each in layout or []]
    sheet = inputs.datasheet(gpu, {"memory": gpu_memory, "bandwidth": gpu_bandwidth, "tflops": gpu_tflops})
    if sheet and url:
        raise KvbatonError("--url measures the costs, and --gpu estimates them. Give one of the two.")
    if trace and (prompt_tokens or output_tokens):
        raise KvbatonError("--trace has its own lengths. Leave out --prompt-tokens and --output-tokens.")
    settings = ServeSettings.without_env(**settings.model_dump(include=set(SETTINGS)))
    files = ModelFiles.of(settings)
    context = files.config.resolve_max_model_len(settings.max_model_len)
    replayed = inputs.trace_traffic(trace, context) if trace else None
    traffic = replayed or inputs.random_traffic(prompt_tokens, output_tokens, context)

    if sheet:
        platform = estimate(sheet, files.config, settings)
    else:
        platform = asyncio.run(
            measure_mesh(files, settings, url, api_key) if url else measure_host(files, settings)
        )
    if kv_bandwidth:
        platform = replace(platform, kv_bandwidth=kv_bandwidth * 1e9)
    rate = rate or (replayed.rate if replayed else None)
    scenario = Scenario(files.config, settings, platform, budget or platform.count, traffic, rate, requests)
    predictions = rank_layouts(scenario, layouts, top)

    report = plan_json(scenario, predictions)
    if plot_path:
        curves = {str(each.layout): each.attainment for each in predictions}
        plot_path.write_text(plot(curves, "Simulated requests within their latency targets"), "utf-8")
    if str(json_path) == "-":
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)
        if json_path:
            json_path.write_text(json.dumps(report, indent=2) + "\n")
    raise typer.Exit(not predictions[0].goodput)
