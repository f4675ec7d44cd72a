"""gpt-oss, with the keys of config.json that only it has. families.py has its row."""

from typing import Any

from pydantic import BaseModel

from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.config_json import ConfigReader, require
from kvbaton.common.model.feed_forward import SWIGLU_ALPHA, SWIGLU_LIMIT, MlpNames

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _Keys(BaseModel):
    swiglu_limit: float = SWIGLU_LIMIT
    swiglu_alpha: float = SWIGLU_ALPHA


def gpt_oss(c: ConfigReader) -> ModelConfig:
    keys = c.more_keys(_Keys)
    require("swiglu_limit", keys.swiglu_limit, SWIGLU_LIMIT)
    require("swiglu_alpha", keys.swiglu_alpha, SWIGLU_ALPHA)
    names = MlpNames(("mlp.experts.gate_up_proj",) * 2, "mlp.experts.down_proj")
    experts = c.mixture("mlp.router", names, "swigluoai", bias=True, interleaved=True)
    windows = c.windows(True, lambda layer: layer % 2 == 0)
    return c.model(c.attention(windows, sinks=True), [experts for _ in c.layers])


def respell(raw: dict[str, Any]) -> dict[str, Any]:
    return raw if raw.get("rope_parameters") or raw.get("rope_scaling") else raw | {"rope_parameters": _ROPE}
