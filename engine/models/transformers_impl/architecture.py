"""Finds transformers' own classes for a config.json. No code that a checkpoint brings or names is run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.transformers_config import refusal


class Unfit(Exception):
    """Why a model cannot be served, as a clause."""


@contextmanager
def refusing(family: str) -> Iterator[None]:
    """Whatever goes wrong in a model's code is a reason to refuse it. The refusal replaces the warnings."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (KvbatonError, MemoryError):
        raise
    except Unfit as reason:
        raise refusal(family, str(reason)) from None
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise refusal(family, f"its code failed with {type(error).__name__}: {cause}") from None


def find_architecture(raw: dict[str, Any]) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    if raw["model_type"] not in CONFIG_MAPPING:
        if raw.get("auto_map"):
            raise Unfit("it needs the code that its auto_map names, and a checkpoint's code is never run")
        raise Unfit(f"transformers {transformers.__version__} does not know it. A later version may")
    config = _read_config(raw)
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unfit("it is not a decoder that generates text")
    if config.get_text_config() is not config:
        raise Unfit("it is multimodal")
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_renamed = config.model_type != raw["model_type"]
    if (
        config.architectures
        and not is_renamed
        and architecture.__name__.lower() not in map(str.lower, config.architectures)
    ):
        raise Unfit(f"its architecture is {config.architectures[0]}, and not {architecture.__name__}")
    # config.json may name kernels on the hub for these, which transformers would download and run.
    config._attn_implementation = config._experts_implementation = "eager"
    config.return_dict, config.output_attentions, config.output_hidden_states = True, False, False
    return architecture, config


def _read_config(raw: dict[str, Any]) -> PreTrainedConfig:
    """From a file, as its users do. Only then is a mistral with layer_types taken for a ministral."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config
