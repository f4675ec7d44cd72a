"""Paged attention. A Triton program takes a tile of queries that share a KV head, with an online softmax.

A prefill has enough tiles to fill the GPU. A decoding sequence has only one, so its context is split among
several programs, and a second kernel merges their partial results (as in Flash-Decoding).

Latent attention uses the same kernel. A tile is then one row, and its heads are in groups that all read the
one latent, as both key and value. The rotated channels are a second product.
"""

import triton
import triton.language as tl

from kvbaton.engine.kernels.cuda.fp8 import from_fp8

LOG2_E = tl.constexpr(1.4426950408889634)  # It multiplies the logits, so that exp2 can replace exp.


@triton.jit(do_not_specialize=["window"])
def attend_kernel(
    q: tl.tensor,  # [rows, QUERY_HEADS, HEAD_SIZE]
    layer: tl.tensor,  # [slots, (K, V) of each KV head, HEAD_SIZE], or [slots, (latent, rotated key)]
    # Shaped like q. With SPLIT it is [tiles, QUERY_HEADS, splits, HEAD_SIZE + 1], and the last channel holds
    # the split's log-sum-exp in base 2.
    out: tl.tensor,
    tiles: tl.tensor,  # [tiles, (start of its block table, first row, rows, first position)]
    block_tables: tl.tensor,
    head_starts: tl.tensor,
    sinks: tl.tensor | None,  # [QUERY_HEADS]
    q_rope: tl.tensor | None,  # [rows, QUERY_HEADS, ROPE_SIZE], for latent attention
    selected: tl.tensor | None,  # [rows, TOP_K]: the positions that each row sees
    window: tl.int32,
    SCALE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,  # HEAD_SIZE, rounded up to a power of two
    QUERIES_PER_KV: tl.constexpr,  # the largest number of query heads that share a KV head
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    tile, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    table, row = block_tables + tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    rows, position = tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)
    token = tl.arange(0, TILE_QUERIES)[:, None] // QUERIES_PER_KV
    query_head = tl.load(head_starts + head) + tl.arange(0, TILE_QUERIES)[:, None] % QUERIES_PER_KV
    channel = tl.arange(0, PADDED_SIZE)[None, :]
    valid = (token < rows) & (query_head < tl.load(head_starts + head + 1))
    offsets = ((row + token) * QUERY_HEADS + query_head) * HEAD_SIZE + channel
    queries = tl.load(q + offsets, valid & (channel < HEAD_SIZE), 0.0)
    if q_rope is not None:
        rope_channel = tl.arange(0, PADDED_ROPE)[None, :]
        at = q_rope + ((row + token) * QUERY_HEADS + query_head) * ROPE_SIZE + rope_channel
        rope_queries = tl.load(at, valid & (rope_channel < ROPE_SIZE), 0.0)

    start, stop = tl.maximum(position + 1 - window, 0), position + rows
    if selected is not None:  # A key's number is then its place in the row's list.
        stop = tl.minimum(stop, TOP_K)
    keys_per_split = tl.cdiv(stop - start, TILE_KEYS * splits) * TILE_KEYS
    start += split * keys_per_split
    stop = tl.minimum(start + keys_per_split, stop)
    max_score, total = tl.full((TILE_QUERIES, 1), -1e30, tl.float32), tl.zeros((TILE_QUERIES, 1), tl.float32)
    if sinks is not None:  # The first split counts them.
        max_score = tl.where(split == 0, tl.load(sinks + query_head, valid, 0.0) * LOG2_E, max_score)
        total = tl.where(split == 0, 1.0, total)
    sums = tl.zeros((TILE_QUERIES, PADDED_SIZE), tl.float32)
    for first in range(start, stop, TILE_KEYS):
        key = first + tl.arange(0, TILE_KEYS)
        # A row whose scores were not finite may have selected any position.
        seen = (
            key
            if selected is None
            else tl.minimum(tl.load(selected + row * TOP_K + key, key < stop, 0), position)
        )
        stored = layer + _slots(table, seen, key < stop, BLOCK_SIZE) * SLOT_STRIDE
        if q_rope is None:
            stored += head * 2 * HEAD_SIZE
        in_range = (key[:, None] < stop) & (channel < HEAD_SIZE)
        keys = _load_kv(stored + channel, in_range, queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if q_rope is not None:
            in_rope = (key[:, None] < stop) & (rope_channel < ROPE_SIZE)
            rope_keys = _load_kv(stored + HEAD_SIZE + rope_channel, in_rope, queries.dtype)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), scores, input_precision="ieee")
        distance = position + token - key[None, :]
        visible = (distance >= 0) & (distance < window) & (key[None, :] < stop)
        scores = tl.where(visible, scores * (LOG2_E * SCALE), float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1)[:, None])
        weights, rescale = tl.exp2(scores - new_max), tl.exp2(max_score - new_max)
        values = (
            keys if q_rope is not None else _load_kv(stored + HEAD_SIZE + channel, in_range, queries.dtype)
        )
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale, input_precision="ieee")
        max_score, total = new_max, total * rescale + tl.sum(weights, 1)[:, None]

    total = tl.maximum(total, 1e-30)
    if SPLIT:
        part = out + ((tile * QUERY_HEADS + query_head) * splits + split) * (HEAD_SIZE + 1)
        tl.store(part + channel, sums / total, valid & (channel < HEAD_SIZE))
        tl.store(part + HEAD_SIZE, max_score + tl.log2(total), valid)
    else:
        tl.store(out + offsets, sums / total, valid & (channel < HEAD_SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    splits: tl.int32,
    QUERY_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    if tl.load(tiles + 4 * tile + 2) > 0:
        split, channel = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, PADDED_SIZE)
        part = parts + ((tile * QUERY_HEADS + head) * splits + split) * (HEAD_SIZE + 1)
        log_sums = tl.load(part + HEAD_SIZE, split < splits, float("-inf"))
        weights = tl.exp2(log_sums - tl.max(log_sums))
        values = tl.load(part + channel[None, :], (split < splits) & (channel[None, :] < HEAD_SIZE), 0.0)
        offsets = out + (tl.load(tiles + 4 * tile + 1) * QUERY_HEADS + head) * HEAD_SIZE + channel
        tl.store(offsets, tl.sum(values * weights, 0) / tl.sum(weights), channel < HEAD_SIZE)


@triton.jit(do_not_specialize=["width"])
def index_scores_kernel(
    q: tl.tensor,  # [rows, HEADS, SIZE]
    weights: tl.tensor,  # [rows, HEADS]
    layer: tl.tensor,  # from the first channel of the indexer's key
    scores: tl.tensor,  # [rows, width]. Those of later positions are left as they are.
    tiles: tl.tensor,  # of one row each
    block_tables: tl.tensor,
    width: tl.int32,
    BLOCK_SIZE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    table, row = block_tables + tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1).to(tl.int64)
    stop = tl.load(tiles + 4 * tile + 2) + tl.load(tiles + 4 * tile + 3)
    head, channel = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    queries = tl.load(q + (row * HEADS + head) * SIZE + channel, (head < HEADS) & (channel < SIZE), 0.0)
    weight = tl.load(weights + row * HEADS + head, head < HEADS, 0.0)
    for first in range(split * TILE_KEYS, stop, splits * TILE_KEYS):
        key = first + tl.arange(0, TILE_KEYS)
        stored = layer + _slots(table, key, key < stop, BLOCK_SIZE) * SLOT_STRIDE
        keys = _load_kv(stored + channel, (key[:, None] < stop) & (channel < SIZE), queries.dtype)
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        tl.store(scores + row * width + key, tl.sum(tl.maximum(products, 0.0) * weight, 0), key < stop)


@triton.jit
def _slots(table: tl.tensor, positions: tl.tensor, mask: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    pages = tl.load(table + positions // BLOCK_SIZE, mask, 0).to(tl.int64)
    return (pages * BLOCK_SIZE + positions % BLOCK_SIZE)[:, None]


@triton.jit
def _load_kv(at: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    stored = tl.load(at, mask, 0.0)
    return from_fp8(stored).to(DTYPE) if stored.dtype == tl.uint8 else stored
