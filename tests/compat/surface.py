"""The public surface of the installed kvbaton, as lines of text.

Each line is one fact, so a compatible change only adds lines. The exception is `X requires Y`: such a
line may go, and a new one breaks the callers of X.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import typing

import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from pydantic_settings import BaseSettings

import kvbaton

# Nothing public lists the commands or the routes, so these two internal names are needed.
from kvbaton.cli.main import app as cli
from kvbaton.gateway.app import create_app
from tests.support.mesh import http, run

SPECIAL_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "nap"}}]


def surface(mesh, scratch):
    # The replies come before the metrics, some of which have no labels until there has been a request.
    parts = [python(), commands(), routes(), replies(mesh), doctor(mesh.model, scratch), metrics(mesh)]
    return {line for part in parts for line in part}


def breaks(released, today):
    missing = [f"missing: {line}" for line in released - today if " requires " not in line]
    demands = [line.partition(" requires ") for line in today - released if " requires " in line]
    added = [f"new: {owner} requires {what}" for owner, _, what in demands if owner in released]
    return sorted(missing + added)


def python():
    yield f"python __version__ is {type(kvbaton.__version__).__name__}"
    for name in kvbaton.__all__:
        exported, owner = getattr(kvbaton, name), f"python {name}"
        yield from members(owner, exported) if inspect.isclass(exported) else function(owner, exported)
    yield from (f"python KvbatonError.{name}" for name in vars(kvbaton.KvbatonError("")) if name[0] != "_")


def members(owner, kind):
    yield owner
    yield from (f"{owner} is {base.__name__}" for base in (Exception, enum.Enum) if issubclass(kind, base))
    if issubclass(kind, enum.Enum):
        yield from (f"{owner}.{name} = {member.value!r}" for name, member in kind.__members__.items())
    if dataclasses.is_dataclass(kind):
        yield from (f"{owner}.{field.name}" for field in dataclasses.fields(kind))
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvbaton")]
    for name in {name for base in ours for name in vars(base) if name[0] != "_" or name in SPECIAL_METHODS}:
        member = getattr(kind, name)
        yield from function(f"{owner}.{name}", member) if callable(member) else [f"{owner}.{name}"]


def function(owner, target):
    yield owner
    yield f"{owner} is {'async' if inspect.iscoroutinefunction(target) else 'not async'}"
    parameters = [p for p in inspect.signature(target, eval_str=True).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters, 1):
        if p.kind is p.VAR_POSITIONAL:
            yield f"{owner}(*)"
        elif p.kind is p.VAR_KEYWORD:  # Unpack[a TypedDict]
            (options,) = typing.get_args(p.annotation)
            yield from (f"{owner}({name}) by keyword" for name in options.__annotations__)
            yield from (f"{owner} requires {name}" for name in options.__required_keys__)
        else:
            if p.kind is not p.POSITIONAL_ONLY:
                yield f"{owner}({p.name}) by keyword"
            if p.kind is not p.KEYWORD_ONLY:
                yield f"{owner}({p.name}) at position {position}"
            required = p.default is p.empty
            yield f"{owner} requires {p.name}" if required else f"{owner}({p.name}) = {p.default!r}"


def commands():
    root = typer.main.get_command(cli)
    yield from command("command kvbaton", root)
    for name, each in root.commands.items():
        if not each.hidden:
            yield from command(f"command {name}", each)


def command(owner, found):
    yield owner
    kind = class_used_by(found.callback, BaseSettings)
    settings = dict(kind.model_fields) if kind else {}
    if found.name == "doctor":  # it borrows a worker's settings, but its model is an optional argument alone
        settings.pop("model", None)
    arguments = [p for p in found.params if p.param_type_name == "argument"]
    for p in (p for p in found.params if not p.hidden):
        if p in arguments:
            names = [f"ARGUMENT{arguments.index(p) + 1}"]
        else:
            names = [flag if p.is_flag else f"{flag} VALUE" for flag in p.opts + p.secondary_opts]
        yield from (f"{owner} {name}" for name in names)
        name, variable, default, required = names[0].split()[0], p.envvar, p.default, p.required
        if field := settings.get(p.name):  # the flag itself has no default, so that the variable can give one
            variable = (field.validation_alias or kind.model_config["env_prefix"] + p.name).upper()
            default, required = field.default, field.is_required()
        if variable:
            yield f"{owner} {name} from {variable}"
        if required:
            yield f"{owner} requires {name}"
        elif default not in (None, "", ()):
            yield f"{owner} {name} = {default}"
        if p.multiple or p.nargs == -1:
            yield f"{owner} {name} repeats"
        if "|" in (p.metavar or ""):
            yield from (f"{owner} {name} takes {choice}" for choice in p.metavar.split("|"))


def routes():
    for route in create_app(None, None).routes:
        for method in route.methods:
            owner = f"http {method} {re.sub(r'{.*}', 'NAME', route.path)}"
            yield owner
            if model := class_used_by(route.endpoint, BaseModel):
                yield from body(f"{owner} body", model)


def body(owner, model):
    yield owner
    yield from (f"{owner}.{name}" for name in (*model.unsupported_defaults, *getattr(model, "no_effect", ())))
    for attribute, field in model.model_fields.items():
        alias = field.validation_alias or attribute
        for name in getattr(alias, "choices", [alias]):
            yield f"{owner}.{name}"
            if field.is_required():
                yield f"{owner} requires {name}"
            elif isinstance(field.default, int | float):
                yield f"{owner}.{name} = {json.dumps(field.default)}"
            yield from value(f"{owner}.{name}", field.annotation)


def value(owner, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from (f"{owner} takes {choice}" for choice in typing.get_args(annotation))
    elif parts := typing.get_args(annotation):
        for part in parts:
            yield from value(owner + "[]" * (typing.get_origin(annotation) is list), part)
    elif inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield from body(owner, annotation)


def class_used_by(handler, base):
    """Finds a command's settings or a route's body, whatever the class is called."""
    used = inspect.getclosurevars(inspect.unwrap(handler))
    classes = filter(inspect.isclass, [*used.nonlocals.values(), *used.globals.values()])
    return next((kind for kind in classes if issubclass(kind, base)), None)


def replies(mesh):
    call = {"messages": CHAT, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    for route, request in {
        "/v1/chat/completions": call | {"logprobs": True, "top_logprobs": 1, "max_tokens": 200},
        "/v1/completions": {"prompt": "Hi", "ignore_eos": True},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [1]},
        "/v1/models": None,
        "/health": None,
        "/status": None,
        "/metrics/targets": None,
    }.items():
        yield from key_paths(f"json {route} ", json.loads(http(f"http://{mesh.http}{route}", request)[1]))
    answer = mesh.client.generate(CHAT, tools=TOOLS, tool_choice="required", max_tokens=2, logprobs=True)
    yield from key_paths("json Client.get_request ", mesh.client.get_request(answer.request_id))
    yield from key_paths("json Client.scale ", mesh.client.scale())
    yield from key_paths("json Client.status ", mesh.client.status())


def doctor(model, scratch):
    """On a made-up TPU host, so that the report has the same keys on every machine."""
    for chip in range(4):
        card = f"sys/bus/pci/devices/0000:0{chip}:00.0"
        files = {f"{card}/vendor": "0x1ae0", f"{card}/device": "0x005e", f"dev/accel{chip}": ""}
        for name, text in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(text)
    variables = {"KVBATON_ROOT": str(scratch), "TPU_ACCELERATOR_TYPE": "v4-8"}
    report = run("doctor", model, "--json", env=os.environ | variables).stdout
    return (path for path in key_paths("json doctor ", json.loads(report)) if ".environment." not in path)


def key_paths(path, found):
    if isinstance(found, dict):
        for key, inner in found.items():
            yield f"{path}.{key}"
            yield from key_paths(f"{path}.{key}", inner)
    elif isinstance(found, list):
        for inner in found:
            yield from key_paths(f"{path}[]", inner)


def metrics(mesh):
    status = mesh.client.status()
    services = [("gateway", mesh.http), ("router", status["routers"][0]["metrics_address"])]
    for service, address in services + [(g["role"], g["metrics_address"]) for g in status["groups"]]:
        for family in text_string_to_metric_families(http(f"http://{address}/metrics")[1]):
            for sample in family.samples:
                if sample.name.startswith("kvbaton_"):
                    yield f"metric {service} {sample.name}{{{','.join(sorted(sample.labels))}}} {family.type}"
