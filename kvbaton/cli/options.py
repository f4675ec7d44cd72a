"""Makes a command's flags from its settings class, so that each setting is written down once."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Any, Concatenate, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import ValidationError

import kvbaton
from kvbaton.common.errors import KvbatonError, first_problem
from kvbaton.common.settings import ClientSettings, Settings, TlsSettings

S = TypeVar("S", bound=Settings)

_SPECIALIST = ("tls_", "mesh_token", "insecure", "admin_key", "prefill_", "decode_", "launcher_")
_VLLM_SPELLINGS = {
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "executor": "--distributed-executor-backend",
    "kv_dtype": "--kv-cache-dtype",
    "max_batch_tokens": "--max-num-batched-tokens",
    "max_sequences": "--max-num-seqs",
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def client_of(settings: ClientSettings, key: str | None = None) -> kvbaton.Client:
    key = key or next(iter(settings.api_key), None)
    return kvbaton.Client(settings.address, api_key=key, **settings.part(TlsSettings))


def parse(kind: type[S], given: dict[str, Any]) -> S:
    """None leaves a setting to its variable or its default."""
    try:
        return kind(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise _explained(error) from None


def with_settings(kind: type[S]) -> Callable[[Callable[Concatenate[S, ...], None]], Callable[..., None]]:
    """The command's first parameter takes the settings, and any others are its own."""

    def decorate(run: Callable[Concatenate[S, ...], None]) -> Callable[..., None]:
        _, *own = signature(run).parameters.values()

        def command(**given: Any) -> None:
            arguments = {parameter.name: given.pop(parameter.name) for parameter in own}
            run(parse(kind, given), **arguments)

        command.__name__, command.__doc__ = run.__name__, run.__doc__
        # In the help, what few people need comes last.
        names = sorted(kind.model_fields, key=lambda name: name.startswith(_SPECIALIST))
        flags = [_parameter(kind, name) for name in names]
        command.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(kind: type[Settings], name: str) -> Parameter:
    field = kind.model_fields[name]
    if name == "model":
        option = typer.Argument(None, help=field.description, show_default=False)
    else:
        option = typer.Option(
            None,
            flag(name),
            *([_VLLM_SPELLINGS[name]] if name in _VLLM_SPELLINGS else []),
            help=f"{field.description}"
            + (f" Default: {field.default}." if field.default not in (None, "", (), False) else ""),
            metavar=None if field.annotation is bool else "|".join(_choices(field.annotation)) or "VALUE",
            show_default=False,
        )
    given_as = bool if field.annotation is bool else list[str] if field.default == () else str
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=given_as | None)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _explained(error: ValidationError) -> KvbatonError:
    field, problem = first_problem(error)
    name = field.partition(".")[0]
    if name == "model":
        return KvbatonError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder.")
    return KvbatonError(f"{flag(name)} (KVBATON_{name.upper()}): {problem}.")
