"""The memory that a rank's weights take, matrix by matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvbaton.common.model.cache import DTYPE_BYTES
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.feed_forward import Routed
from kvbaton.common.model.matrices import MatrixSlice, count_parameters
from kvbaton.common.model.quantized import StoredFormat
from kvbaton.engine.kernels.capabilities import Capabilities
from kvbaton.engine.quantization import (
    MINIFLOAT_GROUP_SIZES,
    bytes_per_stored_weight,
    bytes_per_weight,
    keeps_minifloats,
)
from kvbaton.engine.sharding import Shard


@dataclass(frozen=True)
class WeightMemory:
    backend: Capabilities
    quantization: str
    dtype: str

    def bytes_of(self, shard: Shard) -> int:
        usual, sensitive = (bytes_per_weight(self.quantization, self.dtype, each) for each in (False, True))
        total, others = 0.0, shard.parameters - shard.sensitive_parameters
        vocabulary = shard.sensitive_parameters
        for format, parameters, is_lm_head in _quantized_matrices(shard):
            if self.keeps(format, shard.config):
                total += (
                    parameters * bytes_per_stored_weight(format, shard.config.dtype) * self.backend.packing
                )
                vocabulary -= parameters * is_lm_head
                others -= parameters * (not is_lm_head)
        packing = self.backend.packing if usual < DTYPE_BYTES[self.dtype] else 1
        return int(total + others * usual * packing + vocabulary * sensitive)

    def keeps(self, format: StoredFormat, config: ModelConfig) -> bool:
        """Whether the back end multiplies by weights of this format as they are stored."""
        if not format.is_integer:
            has_kernel = (
                self.backend.keeps_minifloats and (format.block_inputs or 0) % min(MINIFLOAT_GROUP_SIZES) == 0
            )
            return has_kernel and keeps_minifloats(format.bits, self.quantization)
        if format.reorders_inputs and any(config.expert_parameters):
            return self.backend.keeps_reordered_experts
        return self.backend.keeps_integers


def _quantized_matrices(shard: Shard) -> Iterator[tuple[StoredFormat, int, bool]]:
    """The format and parameters of each that config.json calls quantized, and whether it is the LM head."""
    if not (stored := shard.config.stored_format):
        return
    for index in shard.layers:
        for matrix, copies in _matrices(shard, index):
            if format := stored.expected_of(f"model.layers.{index}.{matrix.module}"):
                yield format, copies * count_parameters([matrix]), False
    if shard.has_lm_head and not shard.config.tied_embeddings and (format := stored.expected_of("lm_head")):
        yield format, shard.config.hidden * len(shard.vocabulary), True


def _matrices(shard: Shard, index: int) -> Iterator[tuple[MatrixSlice, int]]:
    """A layer's matrices, and how many there are of each. The first expert stands for all."""
    layer, tp = shard.config.layers[index], shard.tp
    yield from ((matrix, 1) for matrix in layer.matrices(tp))
    if isinstance(mixture := layer.feed_forward, Routed):
        for matrix in mixture.expert.matrices(mixture.within_expert(tp)):
            yield matrix._replace(module=matrix.module.format(0)), len(mixture.local_experts(tp))
