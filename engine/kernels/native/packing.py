"""Packs weights into the layout of planes, panels and rounds that csrc/weights.h describes.

`parts` is one matrix, or a gate and an up projection, which each fill half of every panel. If they are on
torch's meta device, which has shapes but no data, the arena has them packed already.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.grouped import GroupedWeights, quantize_rows, to_groups, to_minifloats
from kvbaton.engine.kernels.minifloats import MinifloatWeights
from kvbaton.engine.kernels.native.arena import Arena
from kvbaton.engine.kernels.native.library import Library, Pointer, c_dtype, ffi, load, new, pointer
from kvbaton.engine.kernels.native.quantize import quantize_groups
from kvbaton.engine.kernels.native.shared_weights import SharedWeights
from kvbaton.engine.kernels.weights import Weights, widen

_PLANE_GAP = 288  # words between planes, so that they do not map to the same CPU cache sets
_MAX_EXCEPTIONS = 0.15  # of a matrix's steps in 12 bits. Each costs a mispredicted branch.


def pad(tensor: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Pads with zeros to a multiple of `rows` rows and of `columns` columns."""
    extra = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    return (F.pad(tensor, extra) if any(extra) else tensor).contiguous()


@dataclass(frozen=True)
class Packer:
    variant: str
    arena: Arena | SharedWeights

    @property
    def library(self) -> Library:
        return load(self.variant)

    def pack(self, parts: Sequence[Weights], quantization: str, sensitive: bool) -> Pointer:
        if minifloats := to_minifloats(parts, quantization):
            return self.minifloats(minifloats)
        quantize = partial(quantize_groups, self.variant)
        if groups := to_groups(parts, quantization, sensitive, quantize, not sensitive):
            return self.grouped(groups)
        floats, int8 = list(map(widen, parts)), quantization == "int8"
        return (not int8 and self.bf12(floats)) or self.plain(floats, int8)

    def bf12(self, parts: Sequence[Tensor]) -> Pointer | None:
        """Packs bfloat16 into 12 bits with no loss. It gives None where 16 bits are as fast."""
        (outputs, inputs), library, zeros = parts[0].shape, self.library, self.arena.zeros
        if parts[0].dtype != torch.bfloat16 or not library.has_bf12() or inputs % library.BF12_INPUTS:
            return None
        matrix = new("matrix", type=library.BF16, inputs=inputs, outputs=outputs, gated=len(parts) == 2)
        parts = [] if parts[0].is_meta else [part.contiguous() for part in parts]
        sources = ffi.new("uint16_t *[]", list(map(pointer, parts)))
        # The layout depends on the values, so a rank that has only shapes reads it from here.
        header = zeros(2, dtype=torch.int64)
        if parts:
            header[0] = library.choose_bf12_window(matrix, sources)
            header[1] = matrix.window_start
        exceptions, matrix.window_start = header.tolist()
        columns = library.panel_columns()
        panels = -(-outputs * (1 + matrix.gated) // columns)
        steps = panels * inputs // 2
        if exceptions > _MAX_EXCEPTIONS * steps:
            return None
        matrix.bits, matrix.weights = 12, pointer(zeros(steps, 3 * columns, dtype=torch.uint8))
        matrix.rests = pointer(zeros(exceptions, columns, dtype=torch.uint8))
        matrix.exceptions = pointer(zeros(exceptions + 1, dtype=torch.int32))
        matrix.first_exceptions = pointer(zeros(panels, dtype=torch.int32))
        if parts:
            library.pack_bf12(matrix, sources)
        return matrix

    def plain(self, parts: Sequence[Tensor], int8: bool) -> Pointer:
        (outputs, inputs), dtype = parts[0].shape, torch.int8 if int8 else parts[0].dtype
        c_type = c_dtype(self.library, dtype)
        depth, planes = self.library.word_depth(c_type), self.library.weight_planes()
        word = torch.int32 if depth * dtype.itemsize == 4 else torch.int16
        matrix = new("matrix", type=c_type, inputs=inputs, outputs=outputs, gated=len(parts) == 2)
        packed = self._allocate_words(matrix, planes, -(-inputs // (depth * planes)), word)
        _, panels, _, _, width = packed.shape
        if int8:
            all_scales = self.arena.zeros(panels, len(parts), width)
            matrix.scales = pointer(all_scales)
        for index, part in enumerate([] if parts[0].is_meta else parts):
            if int8:
                part, scales = quantize_rows(part)
                all_scales[:, index] = pad(scales, width).view(panels, width)
            _store_words(packed, index, pad(part, width, depth * planes).view(word))
        return matrix

    def grouped(self, parts: Sequence[GroupedWeights]) -> Pointer:
        """The parts must have the same format, order and input scales."""
        first, format = parts[0], parts[0].format
        (outputs, groups), size, param_type = first.scales.shape, format.group_size, first.scales.dtype
        library, is_gated = self.library, len(parts) == 2
        matrix = new("matrix", type=library.GROUPED, inputs=first.inputs, outputs=outputs, gated=is_gated)
        matrix.bits, matrix.group_size, matrix.activation_bits = format.bits, size, format.activation_bits
        matrix.padded_inputs, matrix.param_type = groups * size, c_dtype(library, param_type)
        planes, steps = library.group_planes(), groups * size * format.bits // 32
        packed = self._allocate_words(matrix, planes, steps // planes, torch.int32)
        _, panels, _, _, width = packed.shape
        group_params = self.arena.zeros(panels, groups, 2, len(parts), width, dtype=param_type)
        matrix.group_params = pointer(group_params)
        is_packed = first.values.is_meta
        matrix.order, matrix.input_scales = (
            self._store(t, is_packed) for t in (first.order, first.input_scales)
        )
        for index, part in enumerate([] if is_packed else parts):
            values = pad(part.values, 1, size)
            library.pack_groups(matrix, index, pointer(values))
            for kind, each in enumerate((part.scales, part.zeros)):
                group_params[:, :, kind, index] = pad(each, width).view(panels, width, -1).transpose(1, 2)
        return matrix

    def minifloats(self, parts: Sequence[MinifloatWeights]) -> Pointer:
        """The parts must have the same format."""
        first, library, is_gated = parts[0], self.library, len(parts) == 2
        (outputs, groups), bits, size = first.scales.shape, first.bits, first.group_size
        matrix = new("matrix", type=library.MINIFLOATS, inputs=first.inputs, outputs=outputs, gated=is_gated)
        matrix.bits, matrix.group_size, matrix.skipped = bits, size, first.skipped
        matrix.padded_inputs, matrix.param_type = groups * size, c_dtype(library, first.scale_dtype)
        matrix.activation_bits = 16 if first.dtype == torch.bfloat16 else 32
        in_pairs = matrix.activation_bits == 16 and library.word_depth(library.BF16) == 2
        word = torch.int32 if bits == 4 else torch.int16 if in_pairs else torch.uint8
        row_bytes = groups * size * bits // 8
        packed = self._allocate_words(matrix, 1, row_bytes // word.itemsize, word)
        _, panels, _, _, width = packed.shape
        scales = self.arena.zeros(1, panels, groups, len(parts), width, dtype=first.scales.dtype)
        output_scales = self.arena.zeros(1, panels, 1, len(parts), width)
        matrix.group_params, matrix.scales = pointer(scales), pointer(output_scales)
        for index, part in enumerate([] if first.is_meta else parts):
            _store_words(packed, index, pad(part.values, width, row_bytes).view(word))
            _store_words(scales, index, pad(part.scales, width))
            _store_words(output_scales, index, pad(part.output_scales[:, None], width))
        return matrix

    def _store(self, tensor: Tensor | None, is_packed: bool) -> Pointer:
        if tensor is None:
            return ffi.NULL
        stored = self.arena.zeros(*tensor.shape, dtype=tensor.dtype)
        return pointer(stored if is_packed else stored.copy_(tensor))

    def _allocate_words(self, matrix: Pointer, planes: int, rounds: int, word: torch.dtype) -> Tensor:
        """Gives the matrix its weights, and returns them as [plane, panel, round, part, column]."""
        parts = 1 + matrix.gated
        width = self.library.panel_columns() // parts
        panels = -(-matrix.outputs // width)
        plane = panels * rounds * parts * width
        words = self.arena.zeros(planes, plane + _PLANE_GAP, dtype=word)
        matrix.weights, matrix.plane_bytes = pointer(words), words[0].nbytes
        return torch.unflatten(words[:, :plane], 1, (panels, rounds, parts, width))


def _store_words(packed: Tensor, index: int, words: Tensor) -> None:
    """`words` is one part, as [output, step]."""
    planes, panels, rounds, _, width = packed.shape
    packed[:, :, :, index].copy_(words.view(panels, width, rounds, planes).permute(3, 0, 2, 1))
