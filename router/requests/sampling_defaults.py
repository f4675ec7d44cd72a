"""The defaults for sampling that a checkpoint recommends in generation_config.json."""

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.sampling import with_defaults
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.requests.validation import RANGES

_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def recommended(files: ModelFiles) -> dict[str, object]:
    """Those of its values that differ from kvbaton's defaults."""
    theirs, ours = files.json("generation_config.json"), with_defaults(Sampling())
    return {name: theirs[name] for name in _NAMES if theirs.get(name) not in (None, getattr(ours, name))}


def sampling_defaults(files: ModelFiles, generation_config: str) -> Sampling:
    """Has only the fields that the setting takes from the checkpoint."""
    defaults = Sampling()
    for name, value in recommended(files).items() if generation_config == "auto" else ():
        (low, high), kinds = RANGES[name], (int,) if name == "top_k" else (int, float)
        if not (isinstance(value, int | float) and type(value) in kinds and low <= value <= high):
            raise KvbatonError(
                f"generation_config.json: {name} must be from {low} to {high}, not {value!r}. "
                "Correct it, or leave --generation-config out."
            )
        setattr(defaults, name, value)
    return defaults


def note_on_ignored_defaults(files: ModelFiles, generation_config: str) -> str | None:
    values = ", ".join(f"{name} {value}" for name, value in recommended(files).items())
    if not values or generation_config == "auto":
        return None
    return f"The model recommends {values}. Pass --generation-config auto to make those the defaults."
