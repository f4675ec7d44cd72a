"""Digests of the parts of a model. Two groups exchange KV only if they agree on all of them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

from pydantic_core import to_jsonable_python

from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.rope import Rope
from kvbaton.common.model.template_files import read_templates
from kvbaton.common.model.tokenizer_files import adds_bos, eos_ids, special_tokens, tokenizer_json
from kvbaton.common.settings import RoutingSettings

# The version of worker.proto, transfer.proto and the block hashes. A test fails if they change without it.
PROTOCOL = "5"


def config_fingerprint(files: ModelFiles) -> dict[str, str]:
    """The digests that do not need the weights."""
    ropes, tokenizer = dict[Rope, int](), tokenizer_json(files)
    # Groups that differ only in their context or dtype can use each other's KV.
    config = _canonical(replace(files.config, context=0, dtype="float32"), ropes)
    return {
        "protocol": PROTOCOL,
        "config": digest(config),
        "rope": digest(list(ropes)),
        "tokenizer": hashlib.sha256(tokenizer).hexdigest()[:16],
        "special tokens": digest([special_tokens(files), sorted(eos_ids(files, tokenizer)), adds_bos(files)]),
        "chat template": digest(read_templates(files).for_comparison()),
        "sampling defaults": digest(files.recommended_sampling()),
    }


def _canonical(spec: object, ropes: dict[Rope, int]) -> object:
    """A specification as its kind and the fields that are not at their defaults.

    So a field that is added for a new family changes no other's digest. Each RoPE is moved to `ropes`.
    """
    if isinstance(spec, Rope):
        return ropes.setdefault(spec, len(ropes))
    if isinstance(spec, tuple):
        return [_canonical(each, ropes) for each in spec]
    if not is_dataclass(spec):
        return spec
    given = (each.name for each in fields(spec) if each.compare and getattr(spec, each.name) != each.default)
    return {type(spec).__name__: {name: _canonical(getattr(spec, name), ropes) for name in given}}


def router_fingerprint(files: ModelFiles, settings: RoutingSettings) -> dict[str, str]:
    """The parts that a router takes from its model. It uses only the groups whose model has the same."""
    unused = {
        "chat template": settings.chat_template,
        "sampling defaults": settings.generation_config == "none",
    }
    return {part: value for part, value in config_fingerprint(files).items() if not unused.get(part)}


def fingerprint(files: ModelFiles) -> dict[str, str]:
    # Requests in Redis have this digest of the weights, so the way to compute it must not change.
    weights = hashlib.sha256("".join(map(file_digest, files.weights())).encode()).hexdigest()[:16]
    return config_fingerprint(files) | {"weights": weights}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(part for part, digest in ours.items() if theirs.get(part) != digest)


def protocol_mismatch(group: Mapping[str, str]) -> str:
    versions = f"version {group.get('protocol')}, and the router {PROTOCOL}"
    return f"It speaks protocol {versions}. Run the same release of kvbaton in all services."


def digest(value: object) -> str:
    """Of anything that pydantic can write as JSON. The order of a mapping's keys does not count."""
    canonical = json.dumps(to_jsonable_python(value), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a large file by its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
