"""The types of settings: how each is read from a flag or a variable, and checked."""

import json
import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt
from pydantic_settings import NoDecode

from kvbaton.common.credentials import is_valid_key
from kvbaton.common.limits import MAX_BATCH_TOKENS, MAX_GROUPS

Dtype = Literal["bfloat16", "float16", "float32"]
ParallelSize = Annotated[int, Field(ge=1, le=1024)]
BatchTokens = Annotated[int, Field(ge=1, le=MAX_BATCH_TOKENS)]
Port = Annotated[int, Field(ge=0, le=65535)]
PrefillSize = Annotated[int, Field(ge=0, le=MAX_GROUPS)]
DecodeSize = Annotated[int, Field(ge=1, le=MAX_GROUPS)]


def _check_block_size(size: int) -> int:
    if size % 16 or not 16 <= size <= 1024:
        raise ValueError("must be a multiple of 16, from 16 to 1024")
    return size


def _check_redis_url(url: str) -> str:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("must start with redis://, rediss:// or unix://")
    return url


def _check_key(key: str) -> str:
    if not is_valid_key(key):
        raise ValueError("must have 1 to 1024 ASCII characters, with no space or comma")
    return key


def _check_mesh_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise ValueError("must have 1 to 64 letters, digits and _.-")
    return name


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _split_lines_or_commas(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) and "\n" in value else _split_commas(value)


def to_variable(value: object) -> str:
    """A list is joined by commas. If an item has one, as a path may, each item is a line."""
    items = list(map(str, value)) if isinstance(value, tuple) else [str(value)]
    in_lines = isinstance(value, tuple) and any("," in item for item in items)
    return "".join(f"{item}\n" for item in items) if in_lines else ",".join(items)


def _check_adapters(adapters: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[^\s,=]{1,128}=.+", each) and each.isprintable() for each in adapters):
        raise ValueError("must be NAME=PATH, with a name of up to 128 characters and no space or comma")
    if len({each.partition("=")[0] for each in adapters}) < len(adapters):
        raise ValueError("must give each adapter a name of its own")
    return adapters


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^\s/*,]+/?", origin):
        raise ValueError("must be * or an origin, such as https://app.example.com")
    return origin.removesuffix("/")


def _split_origins(value: Any) -> Any:
    """Takes origins with commas between them, or vLLM's JSON list."""
    text = ",".join(value) if isinstance(value, list | tuple) else value
    return re.findall(r'(?:\[[\da-f:]+\]|[^\s,\[\]"\'])+', text)


def _check_json_object(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError("must be a JSON object")
    return text


Origins = Annotated[
    tuple[Annotated[str, AfterValidator(_check_origin)], ...], NoDecode, BeforeValidator(_split_origins)
]
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_lines_or_commas)]
HostNames = Names
MeshName = Annotated[str, AfterValidator(_check_mesh_name)]
JsonObject = Annotated[str, AfterValidator(_check_json_object)]
Key = Annotated[str, AfterValidator(_check_key)]
Keys = Annotated[tuple[Key, ...], NoDecode, BeforeValidator(_split_commas)]
KeyNames = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")], ...], NoDecode, BeforeValidator(_split_commas)
]
KeyLimit = Annotated[tuple[NonNegativeInt, ...], NoDecode, BeforeValidator(_split_commas)]
Adapters = Annotated[
    tuple[str, ...], NoDecode, BeforeValidator(_split_lines_or_commas), AfterValidator(_check_adapters)
]
# Absolute, since a rank may have another working directory.
Folder = Annotated[
    str, Field(min_length=1), AfterValidator(os.path.expanduser), AfterValidator(os.path.abspath)
]
BlockSize = Annotated[int, AfterValidator(_check_block_size)]
RedisUrl = Annotated[str, AfterValidator(_check_redis_url)]
