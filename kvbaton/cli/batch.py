"""`kvbaton batch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kvbaton.cli.options import ApiKey


def batch(
    input_path: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")
    ],
    output_path: Annotated[
        Path,
        typer.Option("--output", "-o", help="The results. If it exists, lines that succeeded are skipped."),
    ],
    url: Annotated[str, typer.Option(help="The gateway's URL.")] = "127.0.0.1:8000",
    api_key: ApiKey = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests in progress at once.")] = 32,
    retry_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for a server that is unavailable, before stopping.")
    ] = 60,
) -> None:
    """Run a file of requests on a running mesh, at low priority. Exits with 1 if a line failed."""
    import uvloop

    from kvbaton.batch.run import Server, run_batch

    server = Server(url, api_key, retry_timeout)
    try:
        outcome = uvloop.run(run_batch(input_path, output_path, server, concurrency))
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise typer.Exit(130) from None
    print(outcome.summary, file=sys.stderr)
    if outcome.failed:
        raise typer.Exit(1)
