"""`kvbaton bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.cli.options import ApiKey, check_writable
from kvbaton.common.errors import KvbatonError


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help="Any of single, prefill, batch, stall, hand-off, shared, long, chat, edit, agent, rollouts, "
            "schema, goodput, trace, turns, chat-turns, system-prompt and latency. Default: the first four."
        ),
    ] = None,
    url: Annotated[
        list[str] | None,
        typer.Option(help="A server's URL. Repeat it to compare servers. Default: 127.0.0.1:8000."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    api_key: ApiKey = None,
    repeats: Annotated[
        int, typer.Option(min=1, help="Runs of each short workload; the median is reported.")
    ] = 3,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the results here; - is stdout.")
    ] = None,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", help="goodput: write an SVG plot of SLO attainment against rate here."),
    ] = None,
    label: Annotated[list[str] | None, typer.Option(help="A name for each --url, in order.")] = None,
    input_len: Annotated[int, typer.Option(min=1, help="latency: tokens in a prompt.")] = 32,
    output_len: Annotated[int, typer.Option(min=1, help="latency: output tokens of a request.")] = 128,
    batch_size: Annotated[int, typer.Option(min=1, help="latency: requests sent at once.")] = 8,
    n: Annotated[int, typer.Option(min=1, help="latency: choices for each prompt.")] = 1,
    num_iters: Annotated[int, typer.Option(min=1, help="latency: batches to time.")] = 10,
    rate: Annotated[
        float, typer.Option(min=0.01, help="goodput: the first rate to try, in requests/s.")
    ] = 1.0,
    prompt_tokens: Annotated[str, typer.Option(help="goodput: a prompt's tokens, as N or N-M.")] = "128-896",
    output_tokens: Annotated[str, typer.Option(help="goodput: an answer's tokens, as N or N-M.")] = "32-160",
    min_rate: Annotated[float, typer.Option(min=0.001, help="goodput: the lowest rate to try.")] = 0.1,
    ttft_target: Annotated[
        float, typer.Option(min=0, help="goodput: time to first token, in seconds.")
    ] = 2.0,
    tpot_target: Annotated[
        float,
        typer.Option(min=0, help="goodput: mean seconds per output token. One gap may be five times this."),
    ] = 0.05,
    reference_prefill: Annotated[
        float,
        typer.Option(min=1, help="goodput: a peer's prefill rate here. Under 2,000 it loosens the targets."),
    ] = 2000,
    requests: Annotated[
        int, typer.Option(min=1, help="goodput: requests in a full trial. trace: requests to replay.")
    ] = 200,
    trace: Annotated[Path | None, typer.Option(help="trace: a file in Mooncake's or Azure's format.")] = None,
    stretch: Annotated[float, typer.Option(min=0, help="trace: multiply the arrival times by this.")] = 2.0,
    texts: Annotated[
        str, typer.Option(help="agent, rollouts, schema: held-out, or tuning while you tune a server.")
    ] = "held-out",
) -> None:
    """Measure any OpenAI-compatible server."""
    import uvloop

    from kvbaton.bench.goodput import LatencyTargets
    from kvbaton.bench.plot import plot
    from kvbaton.bench.run import compare
    from kvbaton.bench.texts.sets import TextSet
    from kvbaton.bench.traffic import Lengths, RandomTraffic
    from kvbaton.bench.workloads.options import WorkloadOptions
    from kvbaton.cli.table import print_table

    check_writable("--json", json_path)
    check_writable("--plot", plot_path)
    if plot_path and "goodput" not in (workloads or []):
        raise KvbatonError("--plot draws the trials of the goodput workload. Add that, or leave it out.")
    targets = LatencyTargets(ttft_target, tpot_target).scaled_to(reference_prefill)
    traffic = RandomTraffic(
        Lengths.parse(prompt_tokens, "--prompt-tokens"), Lengths.parse(output_tokens, "--output-tokens")
    )
    search = (rate, min(min_rate, rate), targets, traffic)
    options = WorkloadOptions(
        input_len,
        output_len,
        batch_size,
        n,
        num_iters,
        *search,
        requests,
        trace,
        stretch,
        TextSet.read(texts),
    )
    urls = list(dict.fromkeys(url or ["http://127.0.0.1:8000"]))
    report = uvloop.run(
        compare(workloads or ["single", "prefill", "batch", "stall"], urls, model, api_key, options, repeats)
    )
    names = dict(zip(urls, [*(label or []), *urls[len(label or []) :]], strict=False))
    if plot_path:
        plot_path.write_text(plot({names[each]: report["attainment"][each] for each in urls}), "utf-8")
    if str(json_path) == "-":
        print(json.dumps(report, indent=2))
        return
    if "goodput" in (workloads or []):
        print(f"Targets: {targets.ttft:.3g} s to the first token, and {targets.tpot:.3g} s a token")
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
