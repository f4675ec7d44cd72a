"""A random recurrent layer with its formula in float64, and a pool in which to check a back end with it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from kvbaton.common.model.cache import STATE_ROW, STATE_ROW_BYTES, StateLayout
from kvbaton.engine.kernels.specs import CacheShape, ConvolutionSpec, PageShape, RecurrenceSpec
from kvbaton.engine.step import StateBatch
from tests.support.backends import batch_of, ints

PLACES = [(0, 0), (0, 1), (1, 0), (1, 1)]  # a group, and a place within its pages. The layer has the last.


class Layer:
    def __init__(self, kind, key_heads=(0, 0, 1), key_size=11, value_size=21, taps=4):
        """`kind` is delta, mamba or conv. The heads are a rank's, and two others belong to other ranks."""
        torch.manual_seed(0)
        self.kind, self.heads, self.key_size = kind, len(key_heads), 0 if kind == "conv" else key_size
        heads, channels = self.heads, 2 * self.key_size + value_size
        self.floats = self.key_size * value_size + (taps - 1) * channels
        weights, bias = torch.randn(heads, taps, channels) / 2, torch.randn(heads, channels) / 2
        self.convolution = ConvolutionSpec(*PLACES[-1], weights, bias)
        self.recurrence = RecurrenceSpec(
            *(self.convolution, self.key_size, torch.tensor(key_heads, dtype=torch.int32)),
            decay=-torch.logspace(-2, 0.5, heads),
            step_bias=torch.linspace(-4, 1, heads),
            step_limits=(0.01, 1.5) if kind == "mamba" else (0, math.inf),
            skip=torch.randn(heads) if kind == "mamba" else None,
            first_head=1,
            num_squares=heads + 2,
        )
        keys, values = (key_heads[-1] + 1) * key_size, heads * value_size
        self.widths = [values] * 3 if kind == "conv" else [keys, keys, values, values]

    def inputs(self, rows):
        """Each row is a token's qkvz or bcx, and then its scalars."""
        return torch.randn(rows, sum(self.widths) + self.heads * (1 + (self.kind == "delta")))

    def formula(self, state, token):
        """Returns the next state, and the token's outputs."""
        r, key_size, heads = self.recurrence, self.key_size, self.heads
        *parts, scalars = token.double().tensor_split(np.cumsum(self.widths).tolist())
        if self.kind == "conv":
            b, c, x = (each.view(heads, -1) for each in parts)
            new = b * x
        else:
            q, k = (each.view(-1, key_size)[r.key_heads] for each in parts[:2])
            v, z = (each.view(heads, -1) for each in parts[2:])
            new = torch.cat([q, k, v], 1)
        matrix, history = state.tensor_split([key_size * r.value_size], 1)
        seen = torch.cat([history.reshape(heads, -1, new.shape[1]), new[:, None]], 1)
        mixed, history = (seen * r.convolution.weights).sum(1) + r.convolution.bias, seen[:, 1:].flatten(1)
        if self.kind == "conv":
            return history, [(c * mixed).flatten()]

        q, k, v = F.silu(mixed).tensor_split([key_size, 2 * key_size], 1)
        step = F.softplus(scalars[:heads] + r.step_bias).clamp(*r.step_limits)[:, None]
        matrix = (matrix * (r.decay[:, None] * step).exp()).view(heads, key_size, -1)
        if self.kind == "delta":
            q, k = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
            u = scalars[heads:, None].sigmoid() * (v - torch.einsum("hk,hkv->hv", k, matrix))
        else:
            u = step * v
        matrix = matrix + k[:, :, None] * u[:, None]
        out = torch.einsum("hk,hkv->hv", q, matrix)
        out = out / key_size**0.5 if self.kind == "delta" else out + r.skip[:, None] * v
        gated = out * F.silu(z)
        squares = F.pad((out if self.kind == "delta" else gated).square().sum(1), (1, 1))
        return torch.cat([matrix.flatten(1), history], 1), [gated.flatten(), squares]


class Chunk(NamedTuple):
    position: int
    rows: int
    load: int  # a block
    saves: list[tuple[int, int]]  # after so many of its rows, and a block


class Pool:
    """A cache that is full of NaN bits, whose blocks of state are scattered pages."""

    def __init__(self, backend, layer, dtype, blocks=8, block_size=16, head_size=40, make_cache=None):
        self.backend, self.layer, self.expected = backend, layer, {}
        page_rows = block_size * 2 * head_size * dtype.itemsize // STATE_ROW_BYTES
        self.layout = layout = StateLayout(layer.heads, -(-layer.floats // STATE_ROW), page_rows, 2)
        pages = blocks * (layout.pages + 1)  # another rank needs one more for a block
        self.blocks = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(blocks, -1)
        shape = CacheShape(
            (PageShape(2, 1, head_size, 2, 2),), pages * block_size, dtype, block_size, state=layout
        )
        self.cache = (make_cache or backend.kv_cache)(shape)
        bits = torch.full((2, 2, shape.slots, 1, head_size * dtype.itemsize), 255, dtype=torch.uint8)
        self.cache.write(ints(range(shape.slots)), range(2), range(1), bits.view(dtype))

    def slots(self, block, group):
        pages = self.blocks[block, group * self.layout.layer_pages :, None][: self.layout.layer_pages]
        slots = pages * self.layout.page_rows + ints(range(self.layout.page_rows))
        return slots.ravel()[: self.layout.heads * self.layout.head_rows]

    def read(self, block, place=PLACES[-1]):
        slots = self.slots(block, place[0])
        wire = torch.empty(1, len(slots), STATE_ROW)
        self.cache.read_state(slots, range(place[1], place[1] + 1), wire)
        return wire.view(self.layout.heads, -1)[:, : self.layer.floats]

    def write(self, block, state, place=PLACES[-1]):
        wire = F.pad(state, (0, -self.layer.floats % STATE_ROW)).view(1, -1, STATE_ROW)
        self.cache.write_state(self.slots(block, place[0]), range(place[1], place[1] + 1), wire)

    def run(self, chunks, inputs):
        """Returns the back end's outputs."""
        batch = batch_of([(chunk.position, chunk.rows, [0] * 16) for chunk in chunks], 16)
        starts = zip(batch.row_starts, chunks, strict=False)
        saves = [(start + rows - 1, block) for start, chunk in starts for rows, block in chunk.saves]
        rows, saved = ints(saves).reshape(-1, 2).T.copy()
        states = StateBatch(self.blocks[[chunk.load for chunk in chunks]], self.blocks[saved], rows)
        batch = self.cache.prepare(replace(batch, states=states, block_size=self.cache.shape.block_size))
        padded = F.pad(inputs, (0, 0, 0, len(batch.tokens) - len(inputs)), value=torch.nan)
        x, scalars = (
            self.backend.upload(each.contiguous())
            for each in padded.tensor_split([sum(self.layer.widths)], 1)
        )
        if self.layer.kind == "conv":
            outputs = [self.cache.convolve(x, self.layer.convolution, batch)]
        else:
            outputs = self.cache.recur(x, scalars, self.layer.recurrence, batch)
        return [each.cpu()[: len(inputs)].clone() for each in outputs]

    def check(self, chunks, inputs=None):
        """Runs a step. Its outputs, and all states saved so far, must be the formula's."""
        layer, outputs = self.layer, []
        inputs = layer.inputs(sum(chunk.rows for chunk in chunks)) if inputs is None else inputs
        for chunk, tokens in zip(chunks, inputs.split([chunk.rows for chunk in chunks]), strict=True):
            state = self.expected[chunk.load] if chunk.position else torch.zeros(layer.heads, layer.floats)
            for done, token in enumerate(tokens, 1):
                state, results = layer.formula(state.double(), token)
                outputs.append(results)
                self.expected |= {block: state for rows, block in chunk.saves if rows == done}
        for ours, expected in zip(self.run(chunks, inputs), zip(*outputs, strict=True), strict=True):
            assert_near(ours, torch.stack(expected))
        for block, state in self.expected.items():
            assert_near(self.read(block), state)

    def check_history(self, long=70):
        """Steps with every kind of load and save. They must leave other layers' states as they are."""
        states = torch.randn(len(PLACES), self.layer.heads, self.layer.floats)
        for place, state in zip(PLACES, states, strict=True):
            self.write(0, state, place)
        self.expected[0] = states[-1]
        self.check(
            [Chunk(0, long, 1, [(2, 2), (long, 1), (long, 3)]), Chunk(0, 1, 4, [(1, 4)]), Chunk(9, 1, 0, [])]
        )
        # Drafts, and forks of block 3. The first chunk's later saves need what its first one overwrites.
        self.check(
            [
                Chunk(9, 4, 0, [(1, 0), (2, 5)]),
                Chunk(long, 1, 3, [(1, 6)]),
                Chunk(long, 2, 3, [(2, 7)]),
                Chunk(1, 6, 4, [(5, 4)]),
            ]
        )
        self.check([Chunk(3, 1, 5, [(1, 2), (1, 5)]), Chunk(9, 1, 6, []), Chunk(0, 1, 7, [(1, 7)])])
        self.check([Chunk(9, 1, 1, [])])
        for place, state in zip(PLACES[:-1], states, strict=False):
            assert_near(self.read(0, place), state)


def assert_near(ours, expected):
    """Relative to the largest value of each row."""
    scale = expected.abs().amax(1, keepdim=True)
    torch.testing.assert_close(ours.double() / scale, expected.double() / scale, atol=1e-4, rtol=0)
