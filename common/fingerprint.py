"""Digests of everything that two groups must agree on before one can use the other's KV."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from kvbaton.common.model_files import ModelFiles

PROTOCOL = "1"  # the version of worker.proto, transfer.proto and the block hashes


def config_fingerprint(files: ModelFiles) -> dict[str, str]:
    """The digests that do not need the weights. A router compares each group's with its own."""
    shape = asdict(files.config)
    rope = shape.pop("rope")
    del shape["dtype"], shape["context"]
    return {
        "protocol": PROTOCOL,
        "config": _digest(repr(shape)),
        "rope": _digest(repr(rope)),
        "tokenizer": _file_digest(files.folder / "tokenizer.json")[:16],
    }


def fingerprint(files: ModelFiles) -> dict[str, str]:
    return config_fingerprint(files) | {"weights": _digest("".join(map(_file_digest, files.weights())))}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return sorted(part for part, digest in ours.items() if theirs.get(part) != digest)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _file_digest(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a large file by its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
