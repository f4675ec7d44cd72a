"""Reads the quantization_config of config.json, and refuses the formats that cannot be loaded."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator, model_validator

from kvbaton.common.errors import KvbatonError, excerpt, first_validation_error, one_of
from kvbaton.common.model.left_as_floats import is_listed, patterns_of
from kvbaton.common.model.targets import BY_CLASS, Targets

# Keys that do not change what the stored tensors stand for. Any other that is set, and not read, is refused.
# The tensors themselves show which matrices are quantized.
_WHICH_MATRICES = """block_name_to_quantize ignore ignored_layers inside_layer_modules lm_head
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_convert modules_to_not_convert
    quant_block_list targets to_quant_block_names extra_config"""
_CALIBRATION = """act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset
    enable_full_range enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fail_safe
    gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr minmax_lr model_seqlen mse n_samples nsamples
    observer observer_kwargs pad_token_id seqlen tokenizer train_bs true_sequential use_quant_input
    v2 v2_alpha v2_memory_device"""  # v2 is GPTQModel's name for a method, not for the layout gptq_v2
_PROVENANCE = """autoround_version global_compression_ratio is_checkpoint_fp8_serialized meta method
    model_file_base_name model_name_or_path provider quant_method quantization_status version"""
_KERNELS = """backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse pack_impl run_compressed use_cuda_fp16 use_exllama use_exllama_v2"""
_STORED_DTYPES = "fmt scale_dtype scale_fmt zp_dtype"  # each tensor has its own
# kvbaton scales activations and KV itself.
_ACTIVATIONS = """act_bits act_data_type act_dynamic act_group_size act_sym activation_scheme kv_cache_scheme
    output_activations"""
_HARMLESS = frozenset(
    " ".join([_WHICH_MATRICES, _CALIBRATION, _PROVENANCE, _KERNELS, _STORED_DTYPES, _ACTIVATIONS]).split()
)

Minifloats = Literal["fp8", "mxfp8", "mxfp4", "nvfp4"]


@dataclass(frozen=True)
class StoredFormat:
    """How a checkpoint stores its quantized matrices. It may leave any matrix in floating point."""

    layout: Literal["awq", "gptq", "gptq_v2", "pack-quantized", "int-quantized", Minifloats]
    bits: int
    # A scale is shared by a block of this many outputs and this many inputs. None means all of them.
    block_outputs: int | None
    block_inputs: int | None
    has_zero_points: bool = False
    activation_bits: int = 16
    reorders_inputs: bool = False  # GPTQ's activation order
    claims_symmetry: bool = False  # GPTQ stores zero points even then
    left_as_floats: tuple[str, ...] = field(default=(), compare=False, repr=False)  # see left_as_floats.py
    targets: Targets = field(default=Targets(), compare=False, repr=False)
    others: tuple["StoredFormat", ...] = ()  # with mixed precision: the further formats, each for its targets

    @property
    def is_integer(self) -> bool:
        return self.layout not in get_args(Minifloats)

    @property
    def formats(self) -> tuple["StoredFormat", ...]:
        return replace(self, others=()), *self.others

    def expected_of(self, module: str) -> "StoredFormat | None":
        """The format that the config gives a matrix, or None for floats. An LM head must be named."""
        format = self._closest(module)
        is_target = format.targets.match(module) >= BY_CLASS + (module == "lm_head")
        return format if is_target and not is_listed(self.left_as_floats, module) else None

    def of_quantized(self, module: str) -> "StoredFormat":
        """The format of a matrix whose tensors show that it is quantized."""
        format = self._closest(module)
        if not format.targets.match(module) and len(set(self.formats)) > 1:
            cause = f"it has several formats, but gives none to {module}, which is quantized"
            raise _refusal(cause, "Add that name to the targets or quantized_layers of its format.")
        return format

    def _closest(self, module: str) -> "StoredFormat":
        return max(self.formats, key=lambda format: format.targets.match(module))

    def __str__(self) -> str:
        names = (
            f"{each.bits}-bit {each.layout}" if each.is_integer else each.layout for each in self.formats
        )
        return " and ".join(dict.fromkeys(names))


_MXFP4, _NVFP4 = StoredFormat("mxfp4", 4, 1, 32), StoredFormat("nvfp4", 4, 1, 16)
_MXFP8 = StoredFormat("mxfp8", 8, 1, 32)


def _mixed(formats: Iterable[tuple[StoredFormat, Iterable[str]]]) -> StoredFormat | None:
    """One value for all the formats, each of which comes with its targets."""
    targets: dict[StoredFormat, list[str]] = {}
    for format, entries in formats:
        targets.setdefault(format, []).extend(entries)
    distinct = [replace(format, targets=Targets.of(entries)) for format, entries in targets.items()]
    if sum(each.targets.has_class for each in distinct) > 1:
        raise _refusal("config_groups with different formats have the same class of modules as their targets")
    return replace(distinct[0], others=tuple(distinct[1:])) if distinct else None


class _Section(BaseModel, extra="allow"):
    """An object in the config."""

    synonyms: ClassVar[dict[str, str]] = {}  # another name of a key, and the key

    @model_validator(mode="before")
    @classmethod
    def _merge_synonyms(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        merged = {key: value for key, value in raw.items() if key not in cls.synonyms}
        for other, key in cls.synonyms.items():
            if raw.get(other) is None:
                continue
            if merged.get(key) is not None and str(merged[key]).lower() != str(raw[other]).lower():
                cause = f"{key} is {excerpt(merged[key])}, but {other} is {excerpt(raw[other])}"
                raise _refusal(cause, "Remove the one that is wrong.")
            merged[key] = raw[other]
        return merged

    @model_validator(mode="after")
    def _refuse_unknown_keys(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if value and key not in _HARMLESS:
                fix = "Remove it if it does not change how the weights are read, or use another checkpoint."
                raise _refusal(f"{key}: {excerpt(value)} is not supported", fix)
        return self


class _Grouped(_Section):
    """The keys of AWQ and GPTQ."""

    synonyms = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}

    bits: int = 4
    group_size: PositiveInt | Literal[-1] = 128
    checkpoint_format: str | None = None
    sym: bool | None = True
    desc_act: bool | None = False
    static_groups: bool | None = False  # with it, desc_act leaves the groups in order
    data_type: Literal["int"] = "int"
    pack_dtype: str = "int32"
    packing_format: str | None = None  # AutoRound's name for the layout
    dynamic: dict[str, Any] | None = None  # a key that starts with "-:" only leaves matrices unquantized

    def check_packing(self, layout: str) -> None:
        if self.packing_format and self.packing_format.removeprefix("auto_round:") != f"auto_{layout}":
            raise _refusal(f"packing_format {excerpt(self.packing_format)} is not supported with {layout}")
        _require("pack_dtype", self.pack_dtype, "int32")
        if any(value and not key.startswith("-:") for key, value in (self.dynamic or {}).items()):
            raise _refusal("dynamic is not supported")

    @property
    def block_inputs(self) -> int | None:
        return None if self.group_size == -1 else self.group_size


class _Awq(_Grouped):
    synonyms = _Grouped.synonyms | {"version": "checkpoint_format"}

    zero_point: bool = True
    backend: str | None = None

    def stored(self) -> StoredFormat:
        _require("bits", self.bits, 4)
        _require("version", (self.checkpoint_format or "gemm").lower(), "gemm")
        self.check_packing("awq")
        _require("zero_point", self.zero_point, True)
        if self.backend == "llm-awq":
            _require("backend", self.backend, "autoawq")
        return StoredFormat("awq", 4, 1, self.block_inputs, has_zero_points=True)


class _Gptq(_Grouped):
    is_marlin_format: bool = False

    def stored(self) -> StoredFormat:
        layout = "marlin" if self.is_marlin_format else self.checkpoint_format or "gptq"
        _require("bits", self.bits, 4, 8)
        _require("checkpoint_format", layout, "gptq", "gptq_v2")
        self.check_packing(layout)
        return StoredFormat(
            "gptq" if layout == "gptq" else "gptq_v2",
            self.bits,
            1,
            self.block_inputs,
            has_zero_points=True,
            reorders_inputs=bool(self.desc_act) and not self.static_groups,
            claims_symmetry=bool(self.sym),
        )


class _Fp8(_Section):
    expert_dtype: Literal["fp8"] | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def stored(self) -> StoredFormat:
        return StoredFormat("fp8", 8, *self.weight_block_size or (None, None))


class _Mxfp4(_Section):
    """As in gpt-oss, which has it only for its routed experts."""

    def stored(self) -> StoredFormat:
        return replace(_MXFP4, targets=Targets.of([r"re:.*\.experts\."]))


class _Arguments(_Section):
    """How compressed-tensors quantizes a matrix's weights, or its activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    dynamic: bool | str | None = False  # of activations; weights have their scales stored
    strategy: str | None = None
    actorder: str | bool | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    @field_validator("block_structure", mode="before")
    @classmethod
    def _split_old_form(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) else value

    def block(self) -> tuple[int | None, int | None]:
        implied = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        blocks = {"tensor": (None, None), "channel": (1, None), "group": (1, self.group_size)}
        blocks["block"] = self.block_structure or (None, None)
        _require("strategy", self.strategy or implied, *blocks)
        return blocks[self.strategy or implied]


_NAMED_FORMATS = {"mxfp4-pack-quantized": _MXFP4, "nvfp4-pack-quantized": _NVFP4, "mxfp8-quantized": _MXFP8}


class _Scheme(_Section):
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None
    targets: list[str] = ["Linear"]

    def stored(self, format: str) -> StoredFormat:
        weights, activations = self.weights or _Arguments(), self.input_activations
        format = self.format or format
        usual = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
        _require("format", format, *usual, *_NAMED_FORMATS)
        _require("type", weights.type, "int", "float")
        if named := _NAMED_FORMATS.get(format):
            found = weights.type, weights.num_bits, weights.group_size, weights.symmetric
            expected = "float", named.bits, named.block_inputs, True
            for key, *values in zip(
                ("type", "num_bits", "group_size", "symmetric"), found, expected, strict=True
            ):
                _require(f"with {format}, {key}", *values)
            return named
        _require("num_bits", weights.num_bits, *((4, 8) if weights.type == "int" else (8,)))
        if weights.type == "float":
            _require("symmetric", weights.symmetric, True)
            return StoredFormat("fp8", 8, *weights.block())
        return StoredFormat(
            "pack-quantized" if format == "pack-quantized" else "int-quantized",
            weights.num_bits,
            *weights.block(),
            has_zero_points=not weights.symmetric,
            activation_bits=8 if activations and activations.type == "int" else 16,
            reorders_inputs=weights.actorder in (True, "group", "dynamic"),
        )


class _CompressedTensors(_Section):
    config_groups: dict[str, _Scheme] = Field(default_factory=dict)
    format: str = "fakequant"
    sparsity_config: dict[str, Any] | None = None

    def stored(self) -> StoredFormat | None:
        _require("sparsity format", (self.sparsity_config or {}).get("format", "dense"), "dense")
        schemes = (scheme for scheme in self.config_groups.values() if scheme.weights)
        return _mixed((scheme.stored(self.format), scheme.targets or ["Linear"]) for scheme in schemes)


_ALGORITHMS = {
    "FP8": StoredFormat("fp8", 8, None, None),
    "FP8_PER_CHANNEL_PER_TOKEN": StoredFormat("fp8", 8, 1, None),
    "FP8_PB_WO": StoredFormat("fp8", 8, 128, 128),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


class _Algorithm(BaseModel):
    """ModelOpt's other keys only repeat what the algorithm implies, and list the matrices."""

    quant_algo: str | None = None
    group_size: int | None = None

    def format(self) -> StoredFormat:
        _require("ModelOpt's quant_algo", name := self.quant_algo and self.quant_algo.upper(), *_ALGORITHMS)
        format = _ALGORITHMS[str(name)]
        if self.group_size and format.layout != "fp8":
            _require(f"with {name}, group_size", self.group_size, format.block_inputs)
        return format


class _ModelOpt(_Algorithm):
    quantized_layers: dict[str, _Algorithm] = Field(default_factory=dict)

    def stored(self) -> StoredFormat | None:
        if self.quant_algo != "MIXED_PRECISION":
            return self.format()
        if not self.quantized_layers:
            fix = "Copy them from hf_quant_config.json, or remove quantization_config to use that file."
            raise _refusal("MIXED_PRECISION needs quantized_layers", fix)
        return _mixed((algorithm.format(), [name]) for name, algorithm in self.quantized_layers.items())


_METHODS: dict[str, type[_Awq | _Gptq | _Fp8 | _Mxfp4 | _CompressedTensors | _ModelOpt]] = {
    "awq": _Awq,
    "gptq": _Gptq,
    "fp8": _Fp8,
    "mxfp4": _Mxfp4,
    "compressed-tensors": _CompressedTensors,
    "modelopt": _ModelOpt,
}


def parse_quantization(raw: object) -> StoredFormat | None:
    """None if the weights are not quantized."""
    if not raw:
        return None
    keys = raw if isinstance(raw, dict) else {}
    _require("quant_method", method := keys.get("quant_method"), *_METHODS)
    try:
        stored = _METHODS[str(method)].model_validate(keys).stored()
    except ValidationError as error:
        raise _refusal("{}: {}".format(*first_validation_error(error))) from None
    return stored and replace(stored, left_as_floats=patterns_of(keys))


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise _refusal(f"{what} {excerpt(value)} is not supported, only {one_of(supported)}")


def _refusal(
    cause: str, fix: str = "Use another checkpoint of the model, such as the unquantized one."
) -> KvbatonError:
    return KvbatonError(f"config.json: quantization_config: {cause}. {fix}")
