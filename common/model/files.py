"""Finds a model's files, in a folder or on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.families import FAMILIES, MULTIMODAL, parse_config
from kvbaton.common.model.hub import cached_snapshot, download, local_folder, read_json
from kvbaton.common.model.transformers_config import transformers_config
from kvbaton.common.sampling import with_defaults
from kvbaton.common.settings import ModelImpl, ModelSettings
from kvbaton.protos.v1.types_pb2 import Sampling

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_MODEL_OPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    ADAPTER_CONFIG,
    _INDEX_FILE,
    _MODEL_OPT_CONFIG,
]
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NO_CONFIG = "{} has no config.json. Give a model in the transformers format."
_ADAPTER = "{0} has a PEFT adapter. Serve its base model from a folder without it, and add --lora NAME={0}."


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: ModelConfig
    repository: str | None  # the name on the hub; None for a local folder

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        return cls.open(settings.model, settings.revision, settings.max_model_len, settings.model_impl)

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None = None,
        max_model_len: int | None = None,
        impl: ModelImpl = "auto",
    ) -> Self:
        """Downloads everything except the weights, and refuses a model that cannot be served.

        A folder has no revisions, so `revision` is ignored for one, as in transformers.
        """
        local = local_folder(model)
        folder, repository = (local, None) if local else (_hub_folder(model, revision), model)
        if (folder / ADAPTER_CONFIG).is_file():  # transformers would apply it
            raise KvbatonError(_ADAPTER.format(model))
        if not (folder / "config.json").is_file():
            raise KvbatonError(_NO_CONFIG.format(model))
        config = _model_config(_read_config(folder), impl, max_model_len)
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
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def recommended_sampling(self) -> dict[str, object]:
        """The values in generation_config.json that differ from kvbaton's defaults."""
        theirs, ours = self.json("generation_config.json"), with_defaults(Sampling())
        return {
            name: theirs[name] for name in _SAMPLING if theirs.get(name) not in (None, getattr(ours, name))
        }

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded first if need be."""
        # The shards are fetched only if the repository has no single file.
        for names in ([_SINGLE_FILE], [path.name for path in _weight_paths(self.folder)]):
            if self.repository and not has_weights(self.folder):
                download(self.repository, self.commit, ["config.json", *names])
        paths = _weight_paths(self.folder)
        for path in paths:
            if not path.is_file():
                raise KvbatonError(
                    f"{self.repository or self.folder} has no {path.name}. Only safetensors weights are "
                    "supported; transformers' save_pretrained writes them."
                )
        return paths


def refuse_if_unsupported(model: str, revision: str | None, impl: ModelImpl) -> None:
    """Raises only for what its config.json says. A model that cannot be found passes."""
    try:
        folder = local_folder(model) or _hub_folder(model, revision)
    except KvbatonError:
        return
    if (folder / "config.json").is_file():
        _model_config(_read_config(folder), impl)


def _model_config(raw: dict[str, Any], impl: ModelImpl, max_model_len: int | None = None) -> ModelConfig:
    """With `auto`, a row's refusal stands. It may be of a config.json that transformers would misread."""
    has_row = raw.get("model_type") in (*FAMILIES, *MULTIMODAL)
    if impl == "transformers" or (impl == "auto" and not has_row):
        return transformers_config(raw)
    try:
        return parse_config(raw, max_model_len)
    except KvbatonError as error:
        if impl == "auto" and "is not supported" in error.message and not raw.get("quantization_config"):
            raise KvbatonError(f"{error.message} --model-impl transformers may serve it.") from None
        raise


def _read_config(folder: Path) -> dict[str, Any]:
    """ModelOpt may describe its format only in a file of its own."""
    raw, path = read_json(folder / "config.json"), folder / _MODEL_OPT_CONFIG
    if raw.get("quantization_config") or not path.is_file():
        return raw
    section = read_json(path).get("quantization")
    given = section if isinstance(section, dict) else {}
    return raw | {"quantization_config": given | {"quant_method": "modelopt"}}


def has_weights(folder: Path) -> bool:
    return all(path.is_file() for path in _weight_paths(folder))


def _weight_paths(folder: Path) -> list[Path]:
    """As in transformers, a single file wins over an index, which may be left from an earlier save."""
    sharded = (folder / _INDEX_FILE).is_file() and not (folder / _SINGLE_FILE).is_file()
    names = set(read_json(folder / _INDEX_FILE).get("weight_map", {}).values()) if sharded else ()
    return [folder / name for name in sorted(names) or [_SINGLE_FILE]]


def _hub_folder(repository: str, revision: str | None) -> Path:
    """A model that is whole in the cache starts without the network."""
    cached = cached_snapshot(repository, revision, ["config.json", "tokenizer.json", "tokenizer_config.json"])
    if cached and has_weights(cached):
        return cached
    if folder := download(repository, revision, SMALL_FILES) or download(
        repository, revision, [ADAPTER_CONFIG]
    ):
        return folder
    raise KvbatonError(_NO_CONFIG.format(repository))
