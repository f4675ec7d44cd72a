"""`kvbaton bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.common.errors import KvbatonError


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help="Of single, prefill, batch, stall (the default four), hand-off, goodput, trace and latency."
        ),
    ] = None,
    url: Annotated[
        list[str] | None, typer.Option(help="A server; repeat to compare. Default: this host's.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="KVBATON_API_KEY", help="Sent as a bearer token.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each short workload; the median counts.")] = 3,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the results here; - is stdout.")
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="goodput: draw attainment here, as SVG.")
    ] = None,
    label: Annotated[list[str] | None, typer.Option(help="A name for each --url, in order.")] = None,
    input_len: Annotated[int, typer.Option(min=1, help="latency: tokens in a prompt.")] = 32,
    output_len: Annotated[int, typer.Option(min=1, help="latency: tokens in an answer.")] = 128,
    batch_size: Annotated[int, typer.Option(min=1, help="latency: requests sent at once.")] = 8,
    n: Annotated[int, typer.Option(min=1, help="latency: answers to each prompt.")] = 1,
    num_iters: Annotated[int, typer.Option(min=1, help="latency: batches to time.")] = 10,
    rate: Annotated[float, typer.Option(min=0.01, help="goodput: requests a second to start from.")] = 1.0,
    min_rate: Annotated[float, typer.Option(min=0.001, help="goodput: the lowest to try.")] = 0.1,
    ttft_target: Annotated[float, typer.Option(min=0, help="goodput: seconds to a first token.")] = 2.0,
    tpot_target: Annotated[
        float, typer.Option(min=0, help="goodput: mean seconds a token. A pause may be five times this.")
    ] = 0.05,
    requests: Annotated[
        int, typer.Option(min=1, help="goodput, trace: requests that decide the figure.")
    ] = 200,
    trace: Annotated[Path | None, typer.Option(help="trace: a file in Mooncake's format.")] = None,
    stretch: Annotated[float, typer.Option(min=0, help="trace: multiplies its times.")] = 2.0,
) -> None:
    """Measure any OpenAI-compatible server."""
    import uvloop

    from kvbaton.bench.goodput import Targets
    from kvbaton.bench.plot import plot
    from kvbaton.bench.run import compare
    from kvbaton.bench.workloads import Plan
    from kvbaton.cli.table import print_table

    for flag, path in (("--json", json_path), ("--plot", plot_path)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise KvbatonError(f"{flag} {path} cannot be written. Name a file in a folder that exists.")
    if plot_path and "goodput" not in (workloads or []):
        raise KvbatonError("--plot draws the trials of the goodput workload. Add that, or leave it out.")
    search = (rate, min(min_rate, rate), Targets(ttft_target, tpot_target))
    plan = Plan(input_len, output_len, batch_size, n, num_iters, *search, requests, trace, stretch)
    urls = list(dict.fromkeys(url or ["http://127.0.0.1:8000"]))
    report = uvloop.run(
        compare(workloads or ["single", "prefill", "batch", "stall"], urls, model, api_key, plan, repeats)
    )
    names = dict(zip(urls, [*(label or []), *urls[len(label or []) :]], strict=False))
    if plot_path:
        plot_path.write_text(plot({names[each]: report["attainment"][each] for each in urls}), "utf-8")
    if str(json_path) == "-":
        print(json.dumps(report, indent=2))
        return
    print(f"Load sent from {report['client']}\n")
    ratios = (f"first / server {i + 2}" for i in range(len(urls) - 1))
    print_table(
        ["workload", "figure", *names.values(), *ratios], (_row(result, urls) for result in report["results"])
    )
    if json_path:
        json_path.write_text(json.dumps(report, indent=2) + "\n")


def _row(result: dict[str, Any], urls: list[str]) -> list[str]:
    first, *others = values = [result["median"].get(url) for url in urls]
    figures = ["-" if v is None else f"{v:,.{0 if v >= 1000 else 2}f}" for v in values]
    ratios = [f"{first / other:.2f}" if other and first is not None else "-" for other in others]
    return [result["workload"], result["figure"], *figures, *ratios]
