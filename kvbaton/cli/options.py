"""Makes a command's flags from its settings class, so that each setting is written down once."""

import os
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Concatenate, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import ValidationError

import kvbaton
from kvbaton.common.errors import KvbatonError, first_validation_error
from kvbaton.common.settings import ClientSettings, PoolSettings, Settings, TlsSettings

S = TypeVar("S", bound=Settings)

_ADVANCED_PREFIXES = ("tls_", "mesh_token", "insecure", "admin_key", "prefill_", "decode_")
_VLLM_ALIASES = {
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "executor": "--distributed-executor-backend",
    "kv_dtype": "--kv-cache-dtype",
    "max_batch_tokens": "--max-num-batched-tokens",
    "max_sequences": "--max-num-seqs",
}

# For the commands that use HTTP. The variable may be the server's own list, and then its first key is sent.
ApiKey = Annotated[
    str | None,
    typer.Option(
        envvar="KVBATON_API_KEY",
        callback=lambda keys: keys and keys.partition(",")[0].strip(),
        help="The API key to send.",
    ),
]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_writable(flag: str, path: Path | None) -> None:
    """For a command that writes the file only after minutes of work."""
    if path is None or str(path) == "-":
        return
    can_create = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    if path.is_dir() or not (os.access(path, os.W_OK) if path.exists() else can_create):
        raise KvbatonError(f"{flag} {path} cannot be written. Name another file, in a folder that exists.")


def client_of(settings: ClientSettings, key: str | None = None) -> kvbaton.Client:
    key = key or next(iter(settings.api_key), None)
    return kvbaton.Client(settings.address, api_key=key, **settings.subset(TlsSettings))


def parse(settings_class: type[S], given: dict[str, Any]) -> S:
    """A value of None falls back to the setting's environment variable, and then to its default."""
    try:
        return settings_class(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise _flag_error(error) from None


def with_settings(
    settings_class: type[S], only: Sequence[str] = ()
) -> Callable[[Callable[Concatenate[S, ...], None]], Callable[..., None]]:
    """Gives a command a flag for each setting, or `only` for some, and passes it the parsed settings first.

    Its other parameters are ordinary typer arguments and options.
    """

    def decorate(run: Callable[Concatenate[S, ...], None]) -> Callable[..., None]:
        _, *own_parameters = signature(run).parameters.values()

        def command(**given: Any) -> None:
            arguments = {parameter.name: given.pop(parameter.name) for parameter in own_parameters}
            run(parse(settings_class, given), **arguments)

        command.__name__, command.__doc__ = run.__name__, run.__doc__
        # Advanced flags come last in --help.
        names = sorted(
            only or settings_class.of_users(), key=lambda name: name.startswith(_ADVANCED_PREFIXES)
        )
        flags = [_parameter(settings_class, name) for name in names]
        command.__signature__ = Signature([*own_parameters, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(settings_class: type[Settings], name: str) -> Parameter:
    field = settings_class.model_fields[name]
    is_switch = field.annotation in (bool, bool | None)
    if name == "model":
        option = typer.Argument(None, help=field.description, show_default=False)
    else:
        is_shown = field.default is not False and field.default not in (None, "", ())
        # One pool can turn off what is on for both.
        has_opposite = is_switch and name.endswith(tuple(PoolSettings.model_fields))
        option = typer.Option(
            None,
            flag(name) + f"/{flag(f'no_{name}')}" * has_opposite,
            *([_VLLM_ALIASES[name]] if name in _VLLM_ALIASES else []),
            help=f"{field.description}" + (f" Default: {field.default}." if is_shown else ""),
            metavar=None if is_switch else "|".join(_choices(field.annotation)) or "VALUE",
            show_default=False,
        )
    flag_type = bool if is_switch else list[str] if field.default == () else str
    return Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=flag_type | None)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _flag_error(error: ValidationError) -> KvbatonError:
    field, problem = first_validation_error(error)
    name = field.partition(".")[0]
    if name == "model":
        return KvbatonError("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder.")
    return KvbatonError(f"{flag(name)} (KVBATON_{name.upper()}): {problem}.")
