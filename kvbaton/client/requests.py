"""Builds the router's protobuf requests from a caller's prompt and options."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from google.protobuf.message import Message

from kvbaton.client.messages import ChatOptions, Json, Options, Prompt
from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1 import router_pb2 as pb

_CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
# Converters for the options whose protobuf field has another name or type.
_FIELDS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "stop": lambda stop: {"stop": [stop] if isinstance(stop, str) else stop},
    "json_schema": lambda schema: {"json_schema": schema if isinstance(schema, str) else json.dumps(schema)},
    "choice": lambda texts: {"choice": {"texts": texts}},
    "tools": lambda tools: {"tools": list(map(json.dumps, tools))},
    "tool_choice": lambda c: (
        {"tool_choice": c} if isinstance(c, str) else {"tool_name": c["function"]["name"]}
    ),
    "add_special_tokens": lambda add: {"bare": not add},
    "chat_template_kwargs": lambda variables: {"template_kwargs": json.dumps(variables)},
}


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    with _errors_of("prompt"):  # not merged, since that would copy a huge prompt several times
        request = pb.GenerateRequest(**_prompt_field(prompt))
    if len(given := [name for name in _CONSTRAINTS if options.get(name) is not None]) > 1:
        raise KvbatonError(f"Give one constraint, not {' and '.join(given)}.", param=given[1])
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise KvbatonError(f"There is no option named {name}.", param=name)
        _set(request, name, value)
    return request


def tokenize_request(
    prompt: str | Sequence[Json], bare: bool = False, options: Mapping[str, Any] = {}
) -> pb.TokenizeRequest:
    with _errors_of("prompt"):
        request = pb.TokenizeRequest(bare=bare, **_prompt_field(prompt))
    for name, value in options.items():
        _set(request, name, value)
    return request


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    request = pb.DetokenizeRequest()
    _merge(request, "token_ids", lambda ids: {"token_ids": ids}, token_ids)
    return request


def scale_request(prefill: int | None, decode: int | None) -> pb.ScaleRequest:
    request = pb.ScaleRequest()
    _merge(request, "prefill", lambda size: {"prefill": size}, prefill)
    _merge(request, "decode", lambda size: {"decode": size}, decode)
    return request


def update_request(model: str, revision: str | None) -> pb.UpdateRequest:
    request = pb.UpdateRequest()
    _merge(request, "model", lambda name: {"model": name}, model)
    _merge(request, "revision", lambda name: {"revision": name}, revision)
    return request


def _set(request: Any, name: str, value: object) -> None:
    if value is None:
        return
    if name in ChatOptions.__annotations__ and not request.HasField("chat"):
        raise KvbatonError(f"{name} is for chats. Give messages as the prompt.", param=name)
    is_top_level = name in ("model", "request_id", "traceparent", "add_special_tokens", "fit_max_tokens")
    into = (
        request if is_top_level else request.chat if name in ChatOptions.__annotations__ else request.sampling
    )
    _merge(into, name, _FIELDS.get(name, lambda value: {name: value}), value)


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"chat": {"messages": list(map(_message, cast(Sequence[Json], prompt)))}}
    return {"tokens": {"ids": prompt}}


def _message(message: Json) -> dict[str, Any]:
    calls = [{"id": call.get("id"), **call["function"]} for call in message.get("tool_calls") or ()]
    return {**message, "tool_calls": calls}


def _merge(message: Message, param: str, fields: Callable[[Any], dict[str, Any]], value: object) -> None:
    """Sets one field at a time, so that a value which protobuf cannot carry is reported by name."""
    with _errors_of(param):
        message.MergeFrom(type(message)(**fields(value)))


@contextmanager
def _errors_of(param: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise KvbatonError(f"{param} has a lone surrogate, which is not text.", param=param) from None
    except KeyError as error:
        raise KvbatonError(f"{param} is not valid: it lacks {error!s:.200}.", param=param) from None
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        raise KvbatonError(f"{param} is not valid: {error!s:.200}", param=param) from None
