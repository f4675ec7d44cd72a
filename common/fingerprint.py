"""Digests of everything that two groups must agree on before one can use the other's KV."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path

from kvbaton.common.model_files import ModelFiles
from kvbaton.common.rope_config import Rope

PROTOCOL = "1"  # the version of worker.proto, transfer.proto and the block hashes


# The fields that the first release hashed, in its order. Any other counts only where it is not at its
# default, so that a new field does not part new groups from old ones.
_CONFIG_FIELDS = (
    "family vocabulary hidden intermediate layers query_heads kv_heads head_size norm_eps windows"
)
_CONFIG_FIELDS += " qkv_bias output_bias qk_norm tied_embeddings"
_ROPE_FIELDS = "type theta factor low_freq_factor high_freq_factor original_max_position_embeddings"
_ROPE_FIELDS += " partial_rotary_factor"


def config_fingerprint(files: ModelFiles) -> dict[str, str]:
    """The digests that do not need the weights. A router compares each group's with its own."""
    config = files.config
    shape = {name: getattr(config, name) for name in _CONFIG_FIELDS.split()}
    for field in sorted(fields(config), key=lambda field: field.name):
        if field.default not in (MISSING, getattr(config, field.name)) and field.name != "sliding_rope":
            shape[field.name] = getattr(config, field.name)
    return {
        "protocol": PROTOCOL,
        "config": _digest(repr(shape)),
        "rope": _digest("".join(_describe(rope) for rope in (config.rope, config.sliding_rope) if rope)),
        "tokenizer": file_digest(files.folder / "tokenizer.json")[:16],
    }


def fingerprint(files: ModelFiles) -> dict[str, str]:
    return config_fingerprint(files) | {"weights": _digest("".join(map(file_digest, files.weights())))}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(part for part, digest in ours.items() if theirs.get(part) != digest)


def _describe(rope: Rope) -> str:
    names = dict.fromkeys([*_ROPE_FIELDS.split(), *sorted(rope.model_dump(exclude_defaults=True))])
    return f"Rope({', '.join(f'{name}={getattr(rope, name)!r}' for name in names)})"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a large file by its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
