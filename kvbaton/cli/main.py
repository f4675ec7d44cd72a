"""The commands. Each imports its code when it runs, so that no process loads another command's libraries."""

import json
import os
from typing import Annotated

import typer

import kvbaton
from kvbaton.cli.admin import drain, scale, update
from kvbaton.cli.batch import batch
from kvbaton.cli.bench import bench
from kvbaton.cli.doctor import doctor
from kvbaton.cli.options import client_of, with_settings
from kvbaton.cli.plan import plan
from kvbaton.cli.selftest import selftest
from kvbaton.cli.vllm_args import ServeCommand
from kvbaton.common.service import exit_on_error
from kvbaton.common.settings import (
    ClientSettings,
    GatewaySettings,
    RouterSettings,
    ServeSettings,
    ServiceSettings,
    WorkerSettings,
)
from kvbaton.launch.services import run_decode, run_gateway, run_prefill, run_router

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Serves large language models as a gRPC mesh of prefill and decode groups.

    Every flag of a service is also an environment variable: --max-model-len is KVBATON_MAX_MODEL_LEN.
    """
    if version:
        print(f"kvbaton {kvbaton.__version__}")
        raise typer.Exit


@app.command(cls=ServeCommand)
@with_settings(ServeSettings)
def serve(settings: ServeSettings) -> None:
    """Run the whole mesh on this host.

    It also takes the common flags of `vllm serve`, and `--config FILE` with any flags in YAML.
    """
    from kvbaton.launch.serve import serve

    serve(settings)


@app.command()
@with_settings(RouterSettings)
def router(settings: RouterSettings) -> None:
    """Run one router."""
    run_router(settings)


@app.command()
@with_settings(WorkerSettings)
def prefill(settings: WorkerSettings) -> None:
    """Run one prefill group."""
    run_prefill(settings)


@app.command()
@with_settings(WorkerSettings)
def decode(settings: WorkerSettings) -> None:
    """Run one decode group."""
    run_decode(settings)


@app.command()
@with_settings(GatewaySettings)
def gateway(settings: GatewaySettings) -> None:
    """Run one OpenAI gateway."""
    run_gateway(settings)


@app.command()
@with_settings(ClientSettings)
def chat(
    settings: ClientSettings,
    message: Annotated[str | None, typer.Argument(help="Ask this, print the answer and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: float = 0.7,
    max_tokens: Annotated[int | None, typer.Option(help="Maximum tokens in an answer.")] = None,
) -> None:
    """Talk to a running mesh."""
    from kvbaton.cli.chat import Conversation

    with client_of(settings) as client:
        conversation = Conversation(client, system, {"temperature": temperature, "max_tokens": max_tokens})
        if message is None:
            conversation.run_interactive()
        else:
            conversation.ask(message)


@app.command()
@with_settings(ClientSettings)
def status(
    settings: ClientSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON of /status.")] = False,
) -> None:
    """Show a running mesh's groups, routers and last events."""
    from kvbaton.cli.status import print_status

    with client_of(settings) as client:
        found = client.status()
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_status(found)


for command in (scale, update, drain, doctor, selftest, plan, bench, batch):
    app.command()(command)


@app.command(hidden=True)
@with_settings(ServiceSettings)
def rank(settings: ServiceSettings) -> None:
    from kvbaton.launch.executors import run_rank

    run_rank(settings)


@app.command(hidden=True)
def ray_head(cpus: Annotated[int, typer.Option()]) -> None:
    from kvbaton.launch.ray_cluster import run_head

    run_head(cpus)


def main() -> None:
    # Numpy is used only for index arrays, so BLAS needs no threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    with exit_on_error():
        app(prog_name="kvbaton")
