"""Reads a slice of a matrix of integers, in each library's layout.

Layout          Values                                  Scales              Zero points
awq             qweight [inputs, packed outputs]        [groups, outputs]   [groups, packed outputs]
gptq_v2         qweight [packed inputs, outputs]        the same            the same
gptq            the same                                the same            the same, but stored minus 1
pack-quantized  weight_packed [outputs, packed inputs]  [outputs, groups]   [packed outputs, groups]
int-quantized   weight [outputs, inputs], signed        the same            [outputs, groups], signed

A packed axis has several unsigned values in each int32, with the first in the lowest bits.
"""

import torch
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.kernels.minifloats import split_nibbles
from kvbaton.engine.kernels.weights import QuantizedWeights
from kvbaton.engine.models.checkpoint import fix_for
from kvbaton.engine.models.stored_matrix import FLOATS, StoredMatrix

_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # in an int32, AWQ has the even outputs and then the odd


class IntegerMatrix(StoredMatrix):
    def read(self, dtype: torch.dtype, shapes_only: bool) -> QuantizedWeights:
        format, scales, shape = self.format, self._scales(), (len(self.part.rows), len(self.part.columns))
        values = torch.empty(shape, dtype=torch.uint8, device="meta") if shapes_only else self._values()
        zeros = self._zeros().to(scales.dtype)
        return QuantizedWeights(
            format.bits, values, scales, zeros, self._groups(), format.activation_bits, dtype
        )

    def _values(self) -> Tensor:
        """uint8 [rows, columns]."""
        (_, (outputs, inputs), rows, columns), layout = self.part, self.format.layout
        if layout == "int-quantized":
            signed = self._stored("weight", (outputs, inputs), rows, columns, dtypes=(torch.int8,))
            values = signed.view(torch.uint8) + self._middle  # it wraps around
            if values.numel() and int(values.max()) >> self.format.bits:
                raise KvbatonError(
                    f"{self.part.module}.weight has values of more than {self.format.bits} bits. "
                    "Correct num_bits in the quantization_config of config.json."
                )
            return values
        if layout == "pack-quantized":
            return self._unpack("weight_packed", (outputs, inputs), (rows, columns), packed_axis=1)
        if layout == "awq":
            return self._unpack_awq("qweight", inputs, columns)
        return self._unpack("qweight", (inputs, outputs), (columns, rows), packed_axis=0)

    def _scales(self) -> Tensor:
        """[rows, groups]."""
        if self.format.layout in ("awq", "gptq", "gptq_v2"):
            shape = self._blocks[::-1]
            return self._stored("scales", shape, range(shape[0]), self.part.rows, dtypes=FLOATS).T
        return self._for_each_row("weight_scale", FLOATS)

    def _zeros(self) -> Tensor:
        """[rows, groups]."""
        groups, rows, format = self._blocks[1], self.part.rows, self.format
        if not format.has_zero_points:
            return torch.tensor(self._middle).expand(len(rows), groups)
        if format.layout == "awq":
            return self._unpack_awq("qzeros", groups, range(groups))
        if format.layout in ("gptq", "gptq_v2"):
            return self._gptq_zeros()[rows.start : rows.stop]
        if format.layout == "pack-quantized" and format.block_outputs == 1:
            return self._unpack("weight_zero_point", self._blocks, (rows, range(groups)), packed_axis=0).T
        return self._for_each_row("weight_zero_point", (torch.int8,)).int() + self._middle

    def _gptq_zeros(self) -> Tensor:
        """[outputs, groups], of the whole matrix. They are used even if the config says sym."""
        (outputs, groups), format = self._blocks, self.format
        # As in GPTQModel, the ones are added to a whole word, so a stored -1 carries into the next value.
        ones = 0 if format.layout == "gptq_v2" else 0x11111111 if format.bits == 4 else 0x01010101
        whole = range(groups), range(outputs)
        zeros = self._unpack("qzeros", (groups, outputs), whole, packed_axis=1, add=ones).T
        other, error = ("gptq", -1) if format.layout == "gptq_v2" else ("gptq_v2", 1)
        if format.claims_symmetry and (zeros == self._middle + error).all():
            raise KvbatonError(
                f"{self.part.module}.qzeros has the symmetric zero points of {other}, not {format.layout}. "
                f"Set checkpoint_format to {other} in the quantization_config of config.json."
            )
        return zeros

    def _groups(self) -> Tensor:
        """The group of each of the slice's inputs. A stored order is used whatever the config says."""
        module, (_, inputs), _, columns = self.part
        names = list(filter(self._has, ("g_idx", "weight_g_idx")))
        if self.format.reorders_inputs and self._blocks[1] > 1 and not names:
            cause = f"config.json says that the inputs are reordered, but {module} has no g_idx."
            raise KvbatonError(f"{cause} {fix_for('g_idx')}")
        for name in names:
            groups = self._stored(name, (inputs,), dtypes=(torch.int32, torch.int64)).long()
            if (
                groups.max() <= 0
            ):  # all 0 in GPTQ, or all -1 in compressed-tensors, means that they are in order
                break
            if groups.min() < 0 or groups.max() >= self._blocks[1]:
                raise KvbatonError(
                    f"{module}.{name} names groups that have no scale. The weights are damaged."
                )
            return groups[columns.start : columns.stop]
        return torch.arange(columns.start, columns.stop) // (self.format.block_inputs or inputs)

    @property
    def _middle(self) -> int:
        """What is added to a signed value to make it unsigned."""
        return 1 << (self.format.bits - 1)

    def _unpack_awq(self, name: str, height: int, lines: range) -> Tensor:
        """uint8 [rows, lines], from a tensor of [height, packed outputs]."""
        _, (outputs, _), rows, _ = self.part
        whole_words = range(rows.start // 8 * 8, rows.stop + -rows.stop % 8)
        values = self._unpack(name, (height, outputs), (lines, whole_words), packed_axis=1).T.contiguous()
        wanted = torch.arange(rows.start, rows.stop) - whole_words.start
        return values[wanted // 8 * 8 + _AWQ_PLACES[wanted % 8]]

    def _unpack(
        self, name: str, shape: tuple[int, int], part: tuple[range, range], packed_axis: int, add: int = 0
    ) -> Tensor:
        """`shape` and `part` count values, not words. In the uint8 result, the packed axis is the last."""
        per_word, packed = 32 // self.format.bits, part[packed_axis]
        stored_shape, stored_part = list(shape), list(part)
        stored_shape[packed_axis] = -(-shape[packed_axis] // per_word)
        stored_part[packed_axis] = range(packed.start // per_word, -(-packed.stop // per_word))
        words = self._stored(name, tuple(stored_shape), *stored_part, dtypes=(torch.int32,))
        words = words if packed_axis else words.T
        values = words.new_empty(words.shape).copy_(words).add_(add).view(torch.uint8)
        if self.format.bits == 4:
            values = split_nibbles(values)
        return values[:, packed.start % per_word :][:, : len(packed)]
