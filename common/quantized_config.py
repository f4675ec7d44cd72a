"""Reads the quantization_config of config.json, and refuses the formats that cannot be loaded."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from kvbaton.common.errors import KvbatonError, excerpt, first_validation_error, one_of


@dataclass(frozen=True)
class StoredFormat:
    """How a checkpoint stores its quantized matrices. It may leave any matrix in floating point."""

    layout: Literal["awq", "gptq", "gptq_v2", "pack-quantized", "int-quantized", "fp8"]
    bits: int
    # A scale is shared by a block of this many outputs and this many inputs. None means all of them.
    block_outputs: int | None
    block_inputs: int | None
    has_zero_points: bool = False
    activation_bits: int = 16
    # GPTQ's activation order. It is not in the repr, of which the model's fingerprint is a digest.
    reorders_inputs: bool = field(default=False, repr=False, compare=False)

    @property
    def is_integer(self) -> bool:
        return self.layout != "fp8"

    def __str__(self) -> str:
        return f"{self.bits}-bit {self.layout}" if self.is_integer else self.layout


class _Grouped(BaseModel):
    """The keys of AWQ and GPTQ."""

    bits: int = 4
    group_size: PositiveInt | Literal[-1] = 128

    @property
    def block_inputs(self) -> int | None:
        return None if self.group_size == -1 else self.group_size


class _Awq(_Grouped):
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None

    def stored(self) -> StoredFormat:
        _require("bits", self.bits, 4)
        _require("version", (self.version or self.format or "gemm").lower(), "gemm")
        _require("zero_point", self.zero_point, True)
        if self.backend == "llm-awq":
            _require("backend", self.backend, "autoawq")
        return StoredFormat("awq", 4, 1, self.block_inputs, has_zero_points=True)


class _Gptq(_Grouped):
    checkpoint_format: str | None = None
    format: str | None = None
    desc_act: bool | None = False
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, Any] | None = None  # a key that starts with "-:" only leaves matrices unquantized
    adapter: Any = None
    rotation: Any = None

    def stored(self) -> StoredFormat:
        layout = "marlin" if self.is_marlin_format else self.checkpoint_format or self.format or "gptq"
        _require("bits", self.bits, 4, 8)
        _require("checkpoint_format", layout, "gptq", "gptq_v2")
        _require("pack_dtype", self.pack_dtype, "int32")
        overrides = [key for key, value in (self.dynamic or {}).items() if value and not key.startswith("-:")]
        _require_unset(dynamic=overrides, adapter=self.adapter, rotation=self.rotation)
        return StoredFormat(
            "gptq" if layout == "gptq" else "gptq_v2",
            self.bits,
            1,
            self.block_inputs,
            has_zero_points=True,
            reorders_inputs=bool(self.desc_act),
        )


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def stored(self) -> StoredFormat:
        return StoredFormat("fp8", 8, *self.weight_block_size or (None, None))


class _Arguments(BaseModel):
    """How compressed-tensors quantizes a matrix's weights, or its activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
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


class _Scheme(BaseModel):
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None

    def stored(self, format: str) -> StoredFormat:
        weights, activations = self.weights or _Arguments(), self.input_activations
        format = self.format or format
        _require("format", format, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        _require("type", weights.type, "int", "float")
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


class _CompressedTensors(BaseModel):
    config_groups: dict[str, _Scheme] = Field(default_factory=dict)
    format: str = "fakequant"
    sparsity_config: dict[str, Any] | None = None
    transform_config: Any = None
    moe_sparsity_config: Any = None

    def stored(self) -> StoredFormat | None:
        _require("sparsity format", (self.sparsity_config or {}).get("format", "dense"), "dense")
        _require_unset(transform_config=self.transform_config, moe_sparsity_config=self.moe_sparsity_config)
        formats = {scheme.stored(self.format) for scheme in self.config_groups.values() if scheme.weights}
        if len(formats) > 1:
            raise _unsupported("config_groups with different formats are not supported")
        return next(iter(formats), None)


_METHODS: dict[str, type[_Awq | _Gptq | _Fp8 | _CompressedTensors]] = {
    "awq": _Awq,
    "gptq": _Gptq,
    "fp8": _Fp8,
    "compressed-tensors": _CompressedTensors,
}


def parse_quantization(raw: object) -> StoredFormat | None:
    """None if the weights are not quantized."""
    if not raw:
        return None
    method = raw.get("quant_method") if isinstance(raw, dict) else None
    _require("quant_method", method, *_METHODS)
    try:
        return _METHODS[str(method)].model_validate(raw).stored()
    except ValidationError as error:
        raise _unsupported("{}: {}".format(*first_validation_error(error))) from None


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise _unsupported(f"{what} {excerpt(value)} is not supported, only {one_of(supported)}")


def _require_unset(**values: object) -> None:
    for name, value in values.items():
        if value:
            raise _unsupported(f"{name} is not supported")


def _unsupported(cause: str) -> KvbatonError:
    fix = "Use another checkpoint of the model, such as the unquantized one."
    return KvbatonError(f"config.json: quantization_config: {cause}. {fix}")
