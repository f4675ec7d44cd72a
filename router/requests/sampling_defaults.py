"""The defaults for sampling that a checkpoint recommends in generation_config.json."""

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.requests.validation import RANGES


def sampling_defaults(files: ModelFiles, generation_config: str) -> Sampling:
    """Has only the fields that the setting takes from the checkpoint."""
    defaults = Sampling()
    for name, value in files.recommended_sampling().items() if generation_config == "auto" else ():
        (low, high), kinds = RANGES[name], (int,) if name == "top_k" else (int, float)
        if not (isinstance(value, int | float) and type(value) in kinds and low <= value <= high):
            raise KvbatonError(
                f"generation_config.json: {name} must be from {low} to {high}, not {value!r}. "
                "Correct it, or leave --generation-config out."
            )
        setattr(defaults, name, value)
    return defaults


def note_on_ignored_defaults(files: ModelFiles, generation_config: str) -> str | None:
    values = ", ".join(f"{name} {value}" for name, value in files.recommended_sampling().items())
    if not values or generation_config == "auto":
        return None
    return f"The model recommends {values}. Pass --generation-config auto to make those the defaults."
