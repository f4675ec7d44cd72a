"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_config import ModelConfig, parse_config

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX_FILE,
]
_NO_CONFIG = "{} has no config.json. Give a model in the transformers format."


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: ModelConfig
    repository: str | None  # the name on the hub; None for a local folder

    @classmethod
    def open(cls, model: str) -> Self:
        """Downloads everything except the weights, and refuses a model that cannot be served."""
        folder, repository = Path(os.path.expanduser(model)), None
        if not folder.is_dir():
            if model.startswith((".", "/", "~")) or folder.exists():
                raise KvbatonError(f"{model} is not a folder. Give a model's folder or its hub name.")
            folder, repository = _download(model, _SMALL_FILES), model
        if not (folder / "config.json").is_file():
            raise KvbatonError(_NO_CONFIG.format(model))
        config = parse_config(_read_json(folder / "config.json"))
        if not (folder / "tokenizer.json").is_file():
            raise KvbatonError(
                f"{model} has no tokenizer.json. transformers writes one: "
                "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
            )
        return cls(folder.absolute(), config, repository)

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
        names = sorted(set(self.json(_INDEX_FILE).get("weight_map", {}).values())) or [_SINGLE_FILE]
        paths = [self.folder / name for name in names]
        if self.repository and not all(path.is_file() for path in paths):
            _download(self.repository, names, revision=self.folder.name)
        for path in paths:
            if not path.is_file():
                raise KvbatonError(
                    f"{self.repository or self.folder} has no {path.name}. Only safetensors weights are "
                    "supported; transformers' save_pretrained writes them."
                )
        return paths


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise KvbatonError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise KvbatonError(f"{path} must hold a JSON object.")
    return content


def _download(repository: str, names: list[str], revision: str | None = None) -> Path:
    # Imported here: a service that is given a folder saves the import's time and memory.
    from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache

    try:
        # A model that is fully cached starts without the network.
        config = None if revision else try_to_load_from_cache(repository, "config.json")
        if isinstance(config, str) and _is_complete(Path(config).parent):
            return Path(config).parent
        # The commit is taken from a file, because a mirror's API may name a newer one than it has files of.
        revision = revision or Path(str(hf_hub_download(repository, "config.json"))).parent.name
        return Path(str(snapshot_download(repository, revision=revision, allow_patterns=names)))
    except errors.GatedRepoError:
        raise KvbatonError(f"{repository} is gated. Accept its terms on the hub and set HF_TOKEN.") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        message = f"{repository} is neither a folder nor a model on the hub. For a private one, set HF_TOKEN."
        raise KvbatonError(message, Code.NOT_FOUND) from None
    except errors.RemoteEntryNotFoundError:
        raise KvbatonError(_NO_CONFIG.format(repository)) from None
    except (OSError, errors.HfHubHTTPError) as error:
        message = (
            f"Could not download {repository}: {error} Check the name and the network, or give a folder."
        )
        raise KvbatonError(message, Code.UNAVAILABLE) from None


def _is_complete(snapshot: Path) -> bool:
    tokenizer = all((snapshot / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json"))
    return tokenizer and any(snapshot.glob("model*.safetensors"))
