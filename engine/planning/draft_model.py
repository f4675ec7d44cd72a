"""Opens a group's draft model, and checks that it suits the model."""

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.kernels.capabilities import Capabilities


def open_draft_model(settings: EngineSettings) -> ModelFiles | None:
    """It must be of a family that has a row, whatever --model-impl says."""
    try:
        return (
            ModelFiles.open(settings.draft_model, None, settings.max_model_len, "native")
            if settings.draft_model
            else None
        )
    except KvbatonError as error:
        raise KvbatonError(f"--draft-model: {error.message}", error.code) from None


def check_draft_model(files: ModelFiles, settings: EngineSettings) -> str | None:
    """Returns the name by which a rank in any working directory can open it.

    Added tokens may differ, as they do among the sizes of a family. That only spoils a few drafts.
    """
    if (draft := open_draft_model(settings)) is None:
        return None
    if _vocabulary(draft) != _vocabulary(files):
        raise KvbatonError(
            f"--draft-model {settings.draft_model} has another tokenizer than "
            f"{files.repository or files.folder}. Give a smaller model of the same family."
        )
    if draft.config.cache.state and not files.config.cache.state:
        raise KvbatonError(
            f"--draft-model {settings.draft_model} has recurrent layers, and the model has none. "
            "Give a draft model that has only attention."
        )
    return draft.repository or str(draft.folder)


def draft_quantization(settings: EngineSettings, backend: Capabilities) -> str:
    return settings.draft_quantization or backend.draft_quantization


def _vocabulary(files: ModelFiles) -> object:
    return files.json("tokenizer.json").get("model", {}).get("vocab")
