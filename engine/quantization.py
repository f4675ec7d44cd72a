"""The formats in which each --quantization stores a model's matrices, and the memory that they take."""

from dataclasses import dataclass

from kvbaton.common.model.cache import DTYPE_BYTES
from kvbaton.common.model.quantized import StoredFormat


@dataclass(frozen=True)
class GroupFormat:
    """Each group of consecutive inputs of one output has a scale and a zero point, both in float16."""

    bits: int  # 4 or 8
    group_size: int
    activation_bits: int  # 8 or 16


_GROUP_FORMATS = {
    "int4": GroupFormat(4, 64, 16),
    "w4a8": GroupFormat(4, 64, 8),
    "w8a8": GroupFormat(8, 128, 8),
}
# With 8-bit activations, the LM head would nearly double the loss of `w8a8`. It adds little to `w4a8`'s.
_SENSITIVE_FORMATS = {
    "int4": GroupFormat(8, 128, 16),
    "w4a8": GroupFormat(8, 128, 8),
    "w8a8": GroupFormat(8, 128, 16),
}
MINIFLOAT_GROUP_SIZES = (128, 64, 32, 16, 8)  # that the kernels have


def group_format(quantization: str, sensitive: bool) -> GroupFormat | None:
    """None for `none`, and for `int8`, which has one scale for each output."""
    return (_SENSITIVE_FORMATS if sensitive else _GROUP_FORMATS).get(quantization)


def bytes_per_weight(quantization: str, dtype: str, sensitive: bool) -> float:
    if grouped := group_format(quantization, sensitive):
        return grouped.bits / 8 + 4 / grouped.group_size
    return 1 if quantization == "int8" else DTYPE_BYTES[dtype]


def keeps_minifloats(bits: int, quantization: str) -> bool:
    """--quantization rounds a checkpoint's 8-bit floats, but could not make its 4-bit ones smaller."""
    return bits == 4 or quantization == "none"


def bytes_per_stored_weight(format: StoredFormat, checkpoint_dtype: str) -> float:
    """For a checkpoint's own values, in groups of up to 128. Integers have a zero point beside each scale."""
    if format.is_integer:
        group_bytes = 2 * DTYPE_BYTES[checkpoint_dtype]
    else:
        group_bytes = 4 if format.layout == "fp8" and format.block_inputs else 1
    return format.bits / 8 + group_bytes / min(format.block_inputs or 128, 128)
