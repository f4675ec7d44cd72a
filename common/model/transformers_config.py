"""The specification of a model that transformers' own code computes.

Only transformers knows such a model's shapes, and importing it takes seconds and hundreds of megabytes. So a
short-lived process is asked, and its answer is kept in a file for the host's other services.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any, cast, get_args

from pydantic import TypeAdapter

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.attention import Attention
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.config_json import require
from kvbaton.common.model.feed_forward import Dense
from kvbaton.common.model.layers import LayerSpec
from kvbaton.common.model.matrices import WHOLE
from kvbaton.common.setting_types import Dtype
from kvbaton.common.state_folder import state_folder
from kvbaton.common.version import VERSION

REFUSED = 3  # the exit status of a process that has printed a refusal, and no description
_INSTALL = "`pip install 'kvbaton[transformers]'`"
_PROGRAM = "kvbaton.engine.models.transformers_impl.describe"
_WITHOUT_EFFECT = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache")


@dataclass(frozen=True, kw_only=True)
class TransformersConfig(ModelConfig):
    """Its attention has the true shapes. Each layer's MLP only stands for a share of all other weights."""

    config_json: str  # without the keys that change no result. So the fingerprint covers all the others.
    transformers: str = field(compare=False)  # the version. Packed weights are shared only within one.


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None


@dataclass(frozen=True)
class Description:
    """What transformers says of a model."""

    vocabulary: int
    hidden: int
    context: int
    tied_embeddings: bool
    parameters: int
    layers: tuple[AttentionShape, ...]

    def to_json(self) -> str:
        return TypeAdapter(Description).dump_json(self).decode()


def refusal(family: str, reason: str) -> KvbatonError:
    return KvbatonError(f"model_type {family} is not supported through transformers: {reason}.")


def lacking(flag: str, fix: str) -> KvbatonError:
    return KvbatonError(f"{flag} is not supported for a model that is served through transformers. {fix}")


def transformers_config(raw: dict[str, Any]) -> TransformersConfig:
    if not (isinstance(family := raw.get("model_type"), str) and re.fullmatch(r"[\w.-]{1,80}", family)):
        raise KvbatonError("config.json has no valid model_type. Give a model in the transformers format.")
    if raw.get("quantization_config") or raw.get("compression_config"):
        raise refusal(family, "the checkpoint is quantized. Give an unquantized one, with --quantization")
    dtype = raw.get("dtype") or raw.get("torch_dtype") or "float32"
    require("dtype", dtype, *get_args(Dtype))
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        raise KvbatonError(
            f"model_type {family} needs transformers, which is not installed. Run {_INSTALL}."
        ) from None
    config_json = json.dumps({key: raw[key] for key in raw if key not in _WITHOUT_EFFECT}, sort_keys=True)
    found = _description(config_json, version)
    return TransformersConfig(
        family=family,
        vocabulary=found.vocabulary,
        hidden=found.hidden,
        layers=_layers(found),
        context=found.context,
        dtype=cast(Dtype, dtype),
        tied_embeddings=found.tied_embeddings,
        norm_eps=0,
        config_json=config_json,
        transformers=version,
    )


def _layers(found: Description) -> tuple[LayerSpec, ...]:
    hidden = found.hidden
    mixers = [Attention(hidden, a.heads, a.kv_heads, a.head_size, None, a.window) for a in found.layers]
    rest = found.parameters - found.vocabulary * hidden * (1 if found.tied_embeddings else 2)
    rest -= sum(mixer.parameters(WHOLE) for mixer in mixers)
    size = max(round(rest / len(mixers) / Dense(hidden, 1).parameters(WHOLE)), 1)
    return tuple(LayerSpec(mixer, Dense(hidden, size)) for mixer in mixers)


def _description(config_json: str, version: str) -> Description:
    name = hashlib.sha256(repr((config_json, version, VERSION)).encode()).hexdigest()[:32]
    path, parse = state_folder() / "transformers" / f"{name}.json", TypeAdapter(Description).validate_json
    with suppress(OSError, ValueError):  # it is missing, or another service is writing it
        return parse(path.read_bytes())
    answer = _ask(config_json)
    if answer.returncode == REFUSED:
        raise KvbatonError(answer.stdout.strip())
    if answer.returncode:
        _ask.cache_clear()  # the next try may succeed
        cause = answer.stderr.strip().rpartition("\n")[2] or f"exit status {answer.returncode}"
        fix = f"Check the free memory, and run {_INSTALL}."
        raise KvbatonError(f"transformers could not describe the model ({cause}). {fix}", Code.INTERNAL)
    with suppress(OSError):  # the folder may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(answer.stdout)
    return parse(answer.stdout)


@cache
def _ask(config_json: str) -> subprocess.CompletedProcess[str]:
    """With -P, Python imports nothing from the working directory, which may be the checkpoint's."""
    command = [sys.executable, "-P", "-m", _PROGRAM]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # some models' code looks for kernels on the hub
    return subprocess.run(command, input=config_json, capture_output=True, text=True, env=offline)
