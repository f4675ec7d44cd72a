"""The memory that a rank's weights take, matrix by matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvbaton.common.model.cache import DTYPE_BYTES
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.latent_attention import LatentAttention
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
        usual *= self.backend.packing if usual < DTYPE_BYTES[self.dtype] else 1
        total = usual * shard.parameters + (sensitive - usual) * shard.sensitive_parameters
        # That is the size of floats. Each matrix that is held otherwise adds its difference.
        for module, parameters in _matrices(shard):
            if (format := _format_of(shard, module)) and self.keeps(format, shard.config):
                size = bytes_per_stored_weight(format, shard.config.dtype) * self.backend.packing
                total += parameters * (size - (sensitive if module == "lm_head" else usual))
        for module, parameters in _matrices_by_head(shard):
            size = DTYPE_BYTES["float32" if _format_of(shard, module) else self.dtype]
            total += parameters * (size - usual)
        return int(total)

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


def _format_of(shard: Shard, module: str) -> StoredFormat | None:
    stored = shard.config.stored_format
    return stored and stored.expected_of(module)


def _matrices(shard: Shard) -> Iterator[tuple[str, int]]:
    """The name and parameters of each that may stay quantized. A layer's first expert stands for all."""
    for index, layer in zip(shard.layers, shard.layer_specs, strict=True):
        yield from (_counted(index, matrix) for matrix in layer.matrices(shard.tp))
        if mixture := layer.mixture:
            experts = len(mixture.local_experts(shard.tp))
            for matrix in mixture.expert.matrices(mixture.within_expert(shard.tp)):
                yield _counted(index, matrix, experts)
    if shard.has_lm_head and not shard.config.tied_embeddings:
        yield "lm_head", shard.config.hidden * len(shard.vocabulary)


def _matrices_by_head(shard: Shard) -> Iterator[tuple[str, int]]:
    """Latent attention splits these into heads. None is rounded, so a quantized one becomes float32."""
    for index, layer in zip(shard.layers, shard.layer_specs, strict=True):
        if isinstance(layer.mixer, LatentAttention):
            yield _counted(index, layer.mixer.from_latent(shard.tp))


def _counted(layer: int, matrix: MatrixSlice, copies: int = 1) -> tuple[str, int]:
    return f"model.layers.{layer}.{matrix.module.format(0)}", copies * count_parameters([matrix])
