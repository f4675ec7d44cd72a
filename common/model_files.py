"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_config import ModelConfig, parse_config
from kvbaton.common.settings import ModelSettings

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_ADAPTER_FILE = "adapter_config.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    _ADAPTER_FILE,
    _INDEX_FILE,
]
_NO_CONFIG = "{} has no config.json. Give a model in the transformers format."
_ADAPTER = (
    "{} has a PEFT adapter, which is not supported. Merge it with PEFT's merge_and_unload, and serve that."
)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: ModelConfig
    repository: str | None  # the name on the hub; None for a local folder

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        return cls.open(settings.model, settings.revision, settings.max_model_len)

    @classmethod
    def open(cls, model: str, revision: str | None = None, max_model_len: int | None = None) -> Self:
        """Downloads everything except the weights, and refuses a model that cannot be served.

        A folder has no revisions, so `revision` is ignored for one, as in transformers.
        """
        folder, repository = Path(os.path.expanduser(model)), None
        if not folder.is_dir():
            if model.startswith((".", "/", "~")) or folder.exists():
                raise KvbatonError(f"{model} is not a folder. Give a model's folder or its hub name.")
            folder, repository = _cached(model, revision) or _download(model, _SMALL_FILES, revision), model
        if (folder / _ADAPTER_FILE).is_file():  # transformers would apply it
            raise KvbatonError(_ADAPTER.format(model))
        if not (folder / "config.json").is_file():
            raise KvbatonError(_NO_CONFIG.format(model))
        config = parse_config(_read_json(folder / "config.json"), max_model_len)
        if not (folder / "tokenizer.json").is_file():
            raise KvbatonError(
                f"{model} has no tokenizer.json. transformers writes one: "
                "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
            )
        return cls(folder.absolute(), config, repository)

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.repository else None

    def json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files; empty if it has none of that name."""
        return _read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def eos_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            value = self.json(name).get("eos_token_id")
            ids.update([value] if isinstance(value, int) else value or [])
        return frozenset(i for i in ids if 0 <= i < self.config.vocabulary)

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded first if need be."""
        for names in ([_SINGLE_FILE], [path.name for path in _weight_paths(self.folder)]):
            if self.repository and not has_weights(self.folder):
                _download(self.repository, names, self.commit)
        paths = _weight_paths(self.folder)
        for path in paths:
            if not path.is_file():
                raise KvbatonError(
                    f"{self.repository or self.folder} has no {path.name}. Only safetensors weights are "
                    "supported; transformers' save_pretrained writes them."
                )
        return paths


def has_weights(folder: Path) -> bool:
    return all(path.is_file() for path in _weight_paths(folder))


def _weight_paths(folder: Path) -> list[Path]:
    """As in transformers, a single file wins over an index, which may be left from an earlier save."""
    sharded = (folder / _INDEX_FILE).is_file() and not (folder / _SINGLE_FILE).is_file()
    names = set(_read_json(folder / _INDEX_FILE).get("weight_map", {}).values()) if sharded else ()
    return [folder / name for name in sorted(names) or [_SINGLE_FILE]]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise KvbatonError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise KvbatonError(f"{path} must hold a JSON object.")
    return content


def _cached(repository: str, revision: str | None) -> Path | None:
    """A model that is whole in the cache starts without the network."""
    # Imported here: a service that is given a folder saves the import's time and memory.
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):
        if isinstance(config := try_to_load_from_cache(repository, "config.json", revision=revision), str):
            snapshot = Path(config).parent
            tokenizer = all(
                (snapshot / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")
            )
            return snapshot if tokenizer and has_weights(snapshot) else None
    return None


def _download(repository: str, names: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, file_exists, hf_hub_download, snapshot_download

    try:
        # The commit is taken from a file, because a mirror's API may name a newer one than it has files of.
        commit = Path(str(hf_hub_download(repository, "config.json", revision=revision))).parent.name
        return Path(str(snapshot_download(repository, revision=commit, allow_patterns=names)))
    except errors.RevisionNotFoundError:
        message = f"{repository} has no revision {revision}. Give --revision a branch, a tag or a commit."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.GatedRepoError:
        raise KvbatonError(f"{repository} is gated. Accept its terms on the hub and set HF_TOKEN.") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        message = f"{repository} is neither a folder nor a model on the hub. For a private one, set HF_TOKEN."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.RemoteEntryNotFoundError:
        is_adapter = file_exists(repository, _ADAPTER_FILE, revision=revision)
        raise KvbatonError((_ADAPTER if is_adapter else _NO_CONFIG).format(repository)) from None
    except (OSError, errors.HfHubHTTPError) as error:
        message = (
            f"Could not download {repository}: {error} Check the name and the network, or give a folder."
        )
        raise KvbatonError(message, Code.UNAVAILABLE) from None
