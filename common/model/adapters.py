"""Opens the LoRA adapters of --lora, which are in PEFT's format, and checks them against the model."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError
from safetensors import SafetensorError, safe_open

from kvbaton.common.errors import KvbatonError, excerpt, first_validation_error, one_of
from kvbaton.common.limits import MAX_LORA_RANK
from kvbaton.common.model.adapter_tokenizer import TOKENIZER_FILES, check_tokenizer
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.files import ADAPTER_CONFIG, ModelFiles
from kvbaton.common.model.fingerprint import file_digest
from kvbaton.common.model.hub import (
    cached_snapshot,
    download,
    latest_commit,
    local_folder,
    read_json,
    set_cached_revision,
)
from kvbaton.common.model.matrices import WHOLE
from kvbaton.common.model.transformers_config import TransformersConfig, lacking
from kvbaton.common.settings import EngineSettings

_WEIGHTS = "adapter_model.safetensors"
# The groups are the module's name in PEFT, its layer, and its name within the layer.
_TENSOR = re.compile(r"base_model\.model\.((?:\w+\.)*?layers\.(\d+)\.([\w.]+))\.lora_[AB]\.weight")
_NOT_SERVED = re.compile(r"\.(vision_tower|multi_modal_projector|visual|mtp)\.")
# Options that matter only to training. Any other that is set, and that `_LoraConfig` lacks, is refused.
_IGNORED_OPTIONS = """astra_config auto_mapping corda_config ensure_weight_tying eva_config fan_in_fan_out
    inference_mode layers_pattern loftq_config lora_dropout lora_ga_config megatron_core peft_version
    qalora_group_size revision runtime_config task_type"""
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")
_Rank = Annotated[int, Field(ge=1, le=MAX_LORA_RANK)]
_PADDED_RANK = 48  # on average, the widest CPU kernels pad a small rank to this
_MERGE = "Merge it into its base with PEFT's merge_and_unload, and serve that."


class LoraModule(NamedTuple):
    """It adds scaling * B @ A to one matrix."""

    stored_name: str  # to which .lora_A.weight and .lora_B.weight are appended
    rank: int
    scaling: float


@dataclass(frozen=True)
class Adapter:
    name: str
    source: str  # its name on the hub, or its folder's absolute path
    weights: Path
    modules: Mapping[str, LoraModule]  # by the matrix's name in the model
    parameters: int
    padded_parameters: int  # about how many it has once a back end has fused and padded its matrices
    base: str  # the model that it was trained on, if it says

    @cached_property
    def digest(self) -> str:
        return self._current_digest()

    def check_unchanged(self) -> None:
        """Call after loading it, since a trainer may have saved it again meanwhile."""
        if self.digest != self._current_digest():
            raise KvbatonError(f"--lora {self.name} changed while it was being loaded. Start again.")

    def _current_digest(self) -> str:
        content = file_digest(self.weights), sorted(self.modules.items())
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


class _LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[re.Pattern[str], _Rank] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None
    use_rslora: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None

    def module(self, name: str) -> LoraModule:
        def first_match(patterns: Mapping[re.Pattern[str], float] | None, default: float) -> float:
            matches = (
                v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key.pattern})$", name)
            )
            return next(matches, default)

        rank, alpha = (
            int(first_match(self.rank_pattern, self.r)),
            first_match(self.alpha_pattern, self.lora_alpha),
        )
        scaling = alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return LoraModule(f"base_model.model.{name}", rank, scaling)

    @property
    def targets_every_layer(self) -> bool:
        by_name = isinstance(self.target_modules, list) and all(map(str.isidentifier, self.target_modules))
        return by_name and not self.exclude_modules and self.layers_to_transform is None


def open_adapters(settings: EngineSettings, config: ModelConfig) -> list[Adapter]:
    """In the order of their names. In a step, the first is adapter 1, and 0 is the base model."""
    if settings.lora and isinstance(config, TransformersConfig):
        raise lacking("--lora", "Merge the adapter with PEFT's merge_and_unload.")
    adapters = []
    for name, _, source in sorted(each.partition("=") for each in settings.lora):
        with _naming(name):
            adapters.append(_open(name, source, config))
    return adapters


def fetch_latest_adapters(settings: EngineSettings) -> None:
    """Brings the cache's copies of the adapters on the hub up to date."""
    for name, _, source in (each.partition("=") for each in settings.lora):
        with _naming(name):
            if not local_folder(source):
                commit = latest_commit(source, None, ADAPTER_CONFIG)
                if snapshot := download(source, commit, [ADAPTER_CONFIG, _WEIGHTS, *TOKENIZER_FILES]):
                    set_cached_revision(snapshot, "main")


def check_tokenizers(adapters: list[Adapter], base: ModelFiles, chat_template: str | None = None) -> None:
    """Trainers save a tokenizer and a chat template beside an adapter. They must be the served ones."""
    for adapter in adapters:
        if any((adapter.weights.parent / file).is_file() for file in TOKENIZER_FILES):
            with _naming(adapter.name):
                check_tokenizer(adapter.weights.parent, base, chat_template)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except KvbatonError as error:
        raise KvbatonError(f"--lora {name}: {error.message}", error.code) from None


def _open(name: str, source: str, config: ModelConfig) -> Adapter:
    local, files = local_folder(source), [ADAPTER_CONFIG, _WEIGHTS]
    folder = local or cached_snapshot(source, None, files) or download(source, None, files + TOKENIZER_FILES)
    for file in files:
        if not (folder and (folder / file).is_file()):
            raise KvbatonError(f"{source} has no {file}. PEFT's save_pretrained writes it.")
    assert folder
    lora, shapes = _read_config(folder / ADAPTER_CONFIG), _read_shapes(folder / _WEIGHTS)
    modules = _find_modules(lora, shapes, config)
    parameters = sum(map(math.prod, shapes.values()))
    padded = sum(max(shape) * max(2 * min(shape), _PADDED_RANK) for shape in shapes.values())
    base = lora.base_model_name_or_path or ""
    return Adapter(name, str(local or source), folder / _WEIGHTS, modules, parameters, padded, base)


def _read_config(path: Path) -> _LoraConfig:
    try:
        lora = _LoraConfig.model_validate(read_json(path))
    except ValidationError as error:
        raise KvbatonError("{}: {}: {}.".format(path.name, *first_validation_error(error))) from None
    if lora.peft_type != "LORA":
        raise KvbatonError(f"peft_type {excerpt(lora.peft_type)} is not supported, only LORA.")
    refused = {
        key: v for key, v in (lora.model_extra or {}).items() if v and key not in _IGNORED_OPTIONS.split()
    }
    if lora.bias != "none":
        refused["bias"] = lora.bias
    if lora.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
        refused["init_lora_weights"] = lora.init_lora_weights
    for option, value in refused.items():
        raise KvbatonError(f"{option}: {excerpt(value)} is not supported. {_MERGE}")
    return lora


def _read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            return {n: tuple(file.get_slice(n).get_shape()) for n in names if not _NOT_SERVED.search(n)}
    except SafetensorError as error:
        raise KvbatonError(f"{path} is damaged: {error}. Download or copy it again.") from None


def _find_modules(
    lora: _LoraConfig, shapes: Mapping[str, tuple[int, ...]], config: ModelConfig
) -> dict[str, LoraModule]:
    def wrong_base(cause: str) -> KvbatonError:
        base = lora.base_model_name_or_path
        return KvbatonError(
            f"It is for another model: {cause}. Serve it with {base or 'its own base model'}."
        )

    modules, adapted, layers, depth = {}, set(), set(), len(config.layers)
    for tensor in shapes:
        parts = _TENSOR.fullmatch(tensor)
        layer = int(parts[2]) if parts else 0
        if layer >= depth:
            raise wrong_base(f"it has a layer {layer}, and this model has {depth} layers")
        matrices = {each.module: each.shape for each in config.layers[layer].matrices(WHOLE)}
        if not (parts and parts[3] in matrices):
            names = one_of(name.partition(".")[2] or name for name in matrices)
            raise KvbatonError(f"{tensor} is not supported, only LoRA on {names}. {_MERGE}")
        module, (outputs, inputs) = lora.module(parts[1]), matrices[parts[3]]
        for kind, expected in (("A", (module.rank, inputs)), ("B", (outputs, module.rank))):
            if (stored := f"{module.stored_name}.lora_{kind}.weight") not in shapes:
                raise KvbatonError(f"{_WEIGHTS} lacks {stored}. Save the adapter again.")
            if shapes[stored] != expected:
                raise wrong_base(
                    f"{stored} is {shapes[stored]}, but its rank and this model imply {expected}"
                )
        modules[f"model.layers.{layer}.{parts[3]}"] = module
        adapted.add(parts[3])
        layers.add(layer)
    if not modules:
        raise KvbatonError(f"{_WEIGHTS} has no weights for the text model. Save the adapter again.")
    later = {each.module for spec in config.layers[max(layers) + 1 :] for each in spec.matrices(WHOLE)}
    if lora.targets_every_layer and adapted & later:
        raise wrong_base(f"it has {max(layers) + 1} layers, and this model has {depth}")
    return modules


def adapter_digests(adapters: list[Adapter]) -> dict[str, str]:
    """For the comparison of a group's ranks."""
    return {f"adapter {adapter.name}": adapter.digest for adapter in adapters}


def note_on_other_base(adapter: Adapter, model: str) -> str | None:
    """A local or quantized copy has another name too, so a name alone is no reason to refuse it."""
    if not adapter.base or Path(adapter.base).name.lower() == Path(model).name.lower():
        return None
    return f"--lora {adapter.name} was trained on {excerpt(adapter.base)}. Check that this is the same model."
