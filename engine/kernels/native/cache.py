"""The cache on the C library, and the kernels that use it: attention and the recurrent mixers."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import Pointer, array_of, c_dtype, ffi, floats, new, pointer
from kvbaton.engine.kernels.native.prefault import Prefaulter
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CachedVector,
    CacheShape,
    ConvolutionSpec,
    RecurrenceSpec,
)
from kvbaton.engine.step import ForwardBatch, Ints

# The memory for so many more tokens is made resident: at once, and in idle time. The margin is two slabs,
# since a step that writes one page of a slab touches all of it.
MARGIN_TOKENS, RESERVE_TOKENS = 1024, 16384


class NativeKvCache:
    def __init__(self, graph_runner: CpuGraphRunner, shape: CacheShape) -> None:
        self._graph_runner, self.shape = graph_runner, shape
        library = graph_runner.library
        slab_bits = library.SLAB_BITS if shape.has_one_shape else 0
        slab_slots = library.PAGE_TOKENS << slab_bits
        slabs = -(-shape.slots // slab_slots)
        self._data = graph_runner.arena.zeros(slabs, slab_slots * shape.slot_values, dtype=shape.dtype)
        self._slot_bytes = shape.slot_values * shape.dtype.itemsize
        token_bytes = shape.tables * self._slot_bytes
        # Its thread gets no tensor: torch aborts if Python exits while a daemon thread frees one. Touching
        # changes no byte, so a last piece after the pool is freed does no harm.
        address, size = ffi.cast("char *", pointer(self._data)), self._data.nbytes
        self._prefaulter = Prefaulter(
            lambda start, stop: library.prefault(address + start, stop - start),
            size=size,
            margin=MARGIN_TOKENS * token_bytes,
            reserve=min(RESERVE_TOKENS * token_bytes, size // 2),
        )
        self._views = [  # for each block table
            new(
                "kv_cache",
                data=pointer(self._data),
                type=c_dtype(library, shape.dtype),
                planes=page.planes,
                heads=page.heads,
                head_size=page.head_size,
                slab_bits=slab_bits,
                slab_bytes=size // slabs,
                state_page_rows=shape.state.page_rows if shape.state else 0,
            )
            for page in shape.pages
        ]
        self._head_starts: dict[tuple[int, ...], Ints] = {}
        self._plans: dict[Hashable, Tensor] = {}

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        if len(batch.block_tables) < self.shape.tables:
            raise ValueError(f"{len(batch.block_tables)} block tables, but the cache has {self.shape.tables}")
        if self.shape.state and not (batch.states and batch.states.loads.shape[1] >= self.shape.state.pages):
            raise ValueError(f"the batch has no states of {self.shape.state.pages} pages")
        pages, size = batch.block_tables, batch.block_size
        self._use_slots((int(pages.max(initial=0)) + 1) * size, pages.size * size)
        return batch

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        return self._call_attention(["rotate_and_store", "attend", "merge_attention"], qkv, attention, batch)

    def store(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> None:
        self._call_attention(["rotate_and_store"], qkv, attention, batch)

    def _call_attention(
        self, kernels: list[str], qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch
    ) -> Tensor:
        a, graph_runner, (_, heads, head_size, *_) = (
            attention,
            self._graph_runner,
            self.shape.pages[attention.table],
        )
        graph_runner.reserve_scratch(graph_runner.library.attention_scratch_bytes(head_size))
        out = graph_runner.buffer("attend", len(qkv), a.head_starts[-1] * head_size)
        head_starts = self._head_starts.setdefault(a.head_starts, np.array(a.head_starts, np.int32))
        arguments = new(
            "attention_arguments",
            cache=self._views[a.table][0],
            plan=pointer(self._plan(a, head_size)),
            qkv=floats(qkv),
            out=floats(out),
            head_starts=array_of("int32_t", head_starts),
            cos_sin=floats(a.cos_sin),
            q_norm=floats(a.q_norm.weight if a.q_norm else None),
            k_norm=floats(a.k_norm.weight if a.k_norm else None),
            sinks=floats(a.sinks),
            new_heads=heads if a.stores else 0,
            v_norm=a.v_norm,
            table=a.table,
            layer=a.layer,
            window=a.window or len(a.cos_sin),
            eps=a.q_norm.eps if a.q_norm else 0,
        )
        graph_runner.call(kernels, arguments, len(qkv), batch)
        return out

    def store_vector(self, x: Tensor, vector: CachedVector, batch: ForwardBatch) -> None:
        arguments = new("store_vector_arguments", vector=self._vector(vector), x=floats(x))
        self._graph_runner.call(["store_vector"], arguments, len(x), batch)

    def select_tokens(
        self, q: Tensor, weights: Tensor, key: CachedVector, top_k: int, batch: ForwardBatch
    ) -> Tensor:
        selected, heads = self._graph_runner.buffer("selected", len(q), top_k), weights.shape[1]
        a = new("select_arguments", key=self._vector(key, heads), q=floats(q), weights=floats(weights))
        a.selected, a.heads, a.top_k = pointer(selected), heads, top_k
        self._graph_runner.call(["select_tokens"], a, len(q), batch)
        return selected

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: CachedVector,
        scale: float,
        selected: Tensor | None,
        batch: ForwardBatch,
    ) -> Tensor:
        out = self._graph_runner.buffer("attend", *q.shape)
        a = new("latent_arguments", latent=self._vector(latent), q=floats(q), q_rope=floats(q_rope))
        a.out, a.heads, a.scale = floats(out), q_rope.shape[1] // latent.rotated, scale
        if selected is not None:
            a.selected, a.top_k = pointer(selected), selected.shape[1]
        self._graph_runner.call(["attend_latent"], a, len(q), batch)
        return out

    def recur(
        self, qkvz: Tensor, scalars: Tensor, recurrence: RecurrenceSpec, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        r, graph_runner, heads = recurrence, self._graph_runner, len(recurrence.decay)
        out = graph_runner.buffer("recur", len(qkvz), heads * r.value_size)
        squares = graph_runner.buffer(("squares", r.first_head, heads), len(qkvz), r.num_squares)
        arguments = new(
            "recurrence_arguments",
            convolution=self._convolution(qkvz, out, r.convolution)[0],
            scalars=floats(scalars),
            squares=floats(squares),
            key_heads=ffi.cast("int32_t *", pointer(r.key_heads)),
            decay=floats(r.decay),
            step_bias=floats(r.step_bias),
            skip=floats(r.skip),
            key_size=r.key_size,
            first_head=r.first_head,
            num_squares=r.num_squares,
        )
        arguments.min_step, arguments.max_step = r.step_limits
        graph_runner.call(["recur"], arguments, len(qkvz), batch)
        return out, squares

    def convolve(self, bcx: Tensor, convolution: ConvolutionSpec, batch: ForwardBatch) -> Tensor:
        out = self._graph_runner.buffer("convolve", len(bcx), bcx.shape[1] // 3)
        self._graph_runner.call(["convolve"], self._convolution(bcx, out, convolution), len(bcx), batch)
        return out

    def read_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._copy_state(slots, layers, wire, to_cache=False)

    def write_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._copy_state(slots, layers, wire, to_cache=True)

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        self._copy(slots, layers, heads, wire, table, to_cache=False)

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        self._use_slots(int(slots.max(initial=0)) + 1, len(slots))
        self._copy(slots, layers, heads, wire, table, to_cache=True)

    def _use_slots(self, stop: int, count: int) -> None:
        """At most `count` slots are about to be written, all below `stop`."""
        self._prefaulter.use((stop - count) * self._slot_bytes, stop * self._slot_bytes)

    def _copy(
        self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int, to_cache: bool
    ) -> None:
        page = self.shape.pages[table]
        expected = (len(layers), page.planes, len(slots), len(heads), page.head_size)
        if (wire.shape, wire.dtype) != (expected, self.shape.dtype) or not wire.is_contiguous():
            raise ValueError(f"KV of {wire.shape} in {wire.dtype}, not {expected} in {self.shape.dtype}")
        extent = (len(slots), layers.start, len(layers), heads.start, len(heads))
        library = self._graph_runner.library
        library.kv_copy(self._views[table], pointer(wire), to_cache, array_of("int32_t", slots), *extent)

    def _copy_state(self, slots: Ints, layers: range, wire: Tensor, to_cache: bool) -> None:
        if wire.shape != (expected := (len(layers), len(slots), STATE_ROW)):
            raise ValueError(f"state of {wire.shape}, not {expected}")
        extent = (len(slots), layers.start, len(layers), self.shape.block_size)
        library = self._graph_runner.library
        library.state_copy(self._views[0], floats(wire), to_cache, array_of("int32_t", slots), *extent)

    def _plan(self, a: AttentionSpec, head_size: int) -> Tensor:
        """The memory in which the kernel keeps a step's tasks, for all the layers that have the same ones."""
        key, runner = (a.table, a.head_starts, a.window or len(a.cos_sin)), self._graph_runner
        if key not in self._plans:
            group = int(np.diff(a.head_starts).max())
            size = runner.library.attention_plan_bytes(runner.max_rows, group, head_size, runner.threads)
            self._plans[key] = runner.arena.zeros(size, dtype=torch.uint8)
        return self._plans[key]

    def _vector(self, v: CachedVector, indexer_heads: int = 0) -> dict[str, object]:
        sizes = len(v.cos_sin), indexer_heads, len(v.channels)
        self._graph_runner.reserve_scratch(self._graph_runner.library.latent_scratch_bytes(*sizes))
        return {
            "cache": self._views[v.table][0],
            "cos_sin": floats(v.cos_sin),
            "weight": floats(v.norm.weight),
            "bias": floats(v.bias),
            "table": v.table,
            "layer": v.layer,
            "first_channel": v.channels.start,
            "channels": len(v.channels),
            "normalized": len(v.norm.weight),
            "rotated": v.rotated,
            "eps": v.norm.eps,
        }

    def _convolution(self, x: Tensor, out: Tensor, spec: ConvolutionSpec) -> Pointer:
        layout, graph_runner, (heads, taps, channels) = (
            self.shape.state,
            self._graph_runner,
            spec.weights.shape,
        )
        assert layout
        graph_runner.reserve_scratch(graph_runner.library.state_scratch_bytes(layout.head_rows, channels))
        return new(
            "convolution_arguments",
            cache=self._views[0][0],
            x=floats(x),
            out=floats(out),
            weights=floats(spec.weights),
            bias=floats(spec.bias),
            layer=spec.layer,
            first_page=spec.group * layout.layer_pages,
            head_rows=layout.head_rows,
            heads=heads,
            taps=taps,
            channels=channels,
        )
