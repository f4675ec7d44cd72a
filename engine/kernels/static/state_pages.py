"""Recurrent state in the pages of static/cache.py, moved a whole page at a time.

Not every device can reinterpret bits. So a 16-bit pool holds a row of state as 64 high parts and then 64 low
parts, whose sums keep at least 16 bits of each value. The padding page is read and written as zeros.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW, STATE_ROW_BYTES, StateLayout
from kvbaton.engine.kernels.specs import CacheShape, ConvolutionSpec
from kvbaton.engine.kernels.static.device import TorchDevice, padded
from kvbaton.engine.kernels.torch_ops import saturate
from kvbaton.engine.step import Ints

COPY_PAGES = 32  # that a transfer copies at a time
HIGH_UNIT, LOW_UNIT = 256, 1 / 8  # With these, float16 parts reach from 1e-8 to 1e7.


class StatePages:
    def __init__(
        self, device: TorchDevice, shape: CacheShape, layers: list[Tensor], lock: AbstractContextManager[bool]
    ) -> None:
        """It replaces the tensors in the cache's list of `layers`, under the cache's lock."""
        assert shape.state
        self._device, self._dtype, self._layers, self._lock = device, shape.dtype, layers, lock
        self.layout, self.padding_page = shape.state, shape.slots // shape.block_size
        self._sizes = self.layout, shape.block_size
        # These are tensors, so that all groups share their programs.
        by_group = np.arange(self.layout.pages, dtype=np.int32).reshape(self.layout.groups, -1)
        self._group_columns = [device.upload(columns) for columns in by_group]
        slot, wire = np.array([self.padding_page * self.layout.page_rows]), torch.zeros(1, 1, STATE_ROW)
        self.write(slot, range(1), wire)  # compiles both now, so that no transfer has to
        self.read(slot, range(1), wire)

    def load(self, blocks: Tensor, place: ConvolutionSpec) -> Tensor:
        """From blocks of [tiles, pages] to the states that kernels/recurrent.py takes."""
        columns = self._group_columns[place.group]
        with self._lock:
            return self._device.jit(_load)(self._layers[place.layer], blocks, columns, *self._sizes)

    def save(self, blocks: Tensor, place: ConvolutionSpec, state: Tensor) -> None:
        jit, layers, columns = self._device.jit, self._layers, self._group_columns[place.group]
        # Within one program, XLA may skip the rounding of the high part, and the low part would then be 0.
        high = None if self._dtype == torch.float32 else jit(_high_part)(state, self._dtype)
        with self._lock:
            layers[place.layer] = jit(_save, 1)(
                layers[place.layer], blocks, columns, state, high, *self._sizes
            )

    def read(self, slots: Ints, layers: range, wire: Tensor) -> None:
        for pages, chosen, at in self._page_batches(slots):
            for into, layer in zip(wire, layers, strict=True):
                with self._lock:
                    stored = self._device.jit(_read_pages)(self._layers[layer], pages, *self._sizes)
                into[chosen] = _joined(stored.cpu()[at])

    def write(self, slots: Ints, layers: range, wire: Tensor) -> None:
        device = self._device
        parts = _split(wire, None if self._dtype == torch.float32 else _high_part(wire, self._dtype))
        for pages, chosen, at in self._page_batches(slots):
            new = parts.new_zeros(COPY_PAGES, self.layout.page_rows, parts.shape[2])
            wanted = torch.zeros(*new.shape[:2], 1, dtype=torch.bool)
            wanted[at] = True
            for rows, layer in zip(parts, layers, strict=True):
                new[at] = rows[chosen]
                arguments = pages, device.upload(new), device.upload(wanted), *self._sizes
                with self._lock:
                    self._layers[layer] = device.jit(_write_rows, 1)(self._layers[layer], *arguments)
        device.wait()

    def _page_batches(
        self, slots: NDArray[np.integer]
    ) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, Tensor]]]:
        """COPY_PAGES pages, which of the slots lie in them, and each of those as a page's index and a row."""
        pages, index = np.unique(slots // self.layout.page_rows, return_inverse=True)
        for first in range(0, len(pages), COPY_PAGES):
            some = padded(pages[first : first + COPY_PAGES].astype(np.int32), COPY_PAGES, self.padding_page)
            chosen = np.flatnonzero((index >= first) & (index < first + COPY_PAGES))
            at = torch.tensor(index[chosen] - first), torch.tensor(slots[chosen] % self.layout.page_rows)
            yield self._device.upload(some), torch.tensor(chosen), at


def _load(layer: Tensor, blocks: Tensor, columns: Tensor, layout: StateLayout, block_size: int) -> Tensor:
    pages = blocks.index_select(1, columns).flatten()
    rows = _zero_padding(_joined(_read_pages(layer, pages, layout, block_size)), pages, layer, block_size)
    floats = layout.heads * layout.head_rows * STATE_ROW
    return rows.reshape(len(blocks), -1)[:, :floats].reshape(len(blocks), layout.heads, -1)


def _save(
    layer: Tensor,
    blocks: Tensor,
    columns: Tensor,
    state: Tensor,
    high: Tensor | None,
    layout: StateLayout,
    block_size: int,
) -> Tensor:
    def by_page(x: Tensor) -> Tensor:
        unused = (layout.layer_pages * layout.page_rows - layout.heads * layout.head_rows) * STATE_ROW
        return F.pad(x.flatten(1), (0, unused)).reshape(-1, layout.page_rows, STATE_ROW)

    pages = blocks.index_select(1, columns).flatten()
    rows = _split(by_page(state), None if high is None else by_page(high))
    return _write_pages(layer, pages, _zero_padding(rows, pages, layer, block_size), block_size)


def _write_rows(
    layer: Tensor, pages: Tensor, new: Tensor, wanted: Tensor, layout: StateLayout, block_size: int
) -> Tensor:
    rows = torch.where(wanted, new, _read_pages(layer, pages, layout, block_size))
    return _write_pages(layer, pages, rows, block_size)


def _read_pages(layer: Tensor, pages: Tensor, layout: StateLayout, block_size: int) -> Tensor:
    """[pages, rows, values of a row in the pool's dtype]. A page with padded heads has room to spare."""
    row_values = STATE_ROW_BYTES // layer.dtype.itemsize
    whole = layer.index_select(0, _slots(pages, block_size)).reshape(len(pages), -1)
    return whole[:, : layout.page_rows * row_values].reshape(len(pages), -1, row_values)


def _write_pages(layer: Tensor, pages: Tensor, rows: Tensor, block_size: int) -> Tensor:
    spare = block_size * layer.shape[1:].numel() - rows.shape[1:].numel()
    whole = F.pad(rows.flatten(1), (0, spare)).reshape(-1, *layer.shape[1:])
    return layer.index_put_((_slots(pages, block_size),), whole)


def _slots(pages: Tensor, block_size: int) -> Tensor:
    offsets = torch.arange(block_size, dtype=torch.int32, device=pages.device)
    return (pages[:, None] * block_size + offsets).flatten()


def _zero_padding(rows: Tensor, pages: Tensor, layer: Tensor, block_size: int) -> Tensor:
    return rows.masked_fill(pages[:, None, None] == len(layer) // block_size - 1, 0)


def _high_part(x: Tensor, dtype: torch.dtype) -> Tensor:
    return saturate(x / HIGH_UNIT, dtype)


def _split(rows: Tensor, high: Tensor | None) -> Tensor:
    if high is None:
        return rows
    return torch.cat([high, saturate((rows - high.float() * HIGH_UNIT) / LOW_UNIT, high.dtype)], -1)


def _joined(rows: Tensor) -> Tensor:
    if rows.dtype == torch.float32:
        return rows
    high, low = rows.float().chunk(2, -1)
    return high * HIGH_UNIT + low * LOW_UNIT
