"""Paged attention. A program takes a tile of queries that share a KV head, with a running softmax.

A prompt has tiles enough to fill the card. A stream has one, so its context is split among several
programs, whose parts a second kernel merges.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["window"])
def attend_kernel(
    q: tl.tensor,  # [rows, QUERY_HEADS, SIZE]
    layer: tl.tensor,  # [slots, (K, V) of each KV head, SIZE]
    out: tl.tensor,  # like q; or if SPLIT, [tiles, QUERY_HEADS, splits, SIZE + 1], last the log of the weight
    tiles: tl.tensor,  # [tiles, (start of its block table, first row, rows, first position)]
    tables: tl.tensor,
    head_starts: tl.tensor,
    window: tl.int32,
    BLOCK_SIZE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # SIZE, up to a power of two
    GROUP: tl.constexpr,  # the most query heads of a KV head
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    tile, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    table, row = tables + tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    rows, position = tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)
    token = tl.arange(0, QUERIES)[:, None] // GROUP
    query_head = tl.load(head_starts + head) + tl.arange(0, QUERIES)[:, None] % GROUP
    channel = tl.arange(0, WIDTH)[None, :]
    live = (token < rows) & (query_head < tl.load(head_starts + head + 1))
    own = ((row + token) * QUERY_HEADS + query_head) * SIZE + channel
    queries = tl.load(q + own, live & (channel < SIZE), 0.0)

    start, stop = tl.maximum(position + 1 - window, 0), position + rows
    share = tl.cdiv(stop - start, KEYS * splits) * KEYS
    start += split * share
    stop = tl.minimum(start + share, stop)
    peak, total = tl.full((QUERIES, 1), -1e30, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, WIDTH), tl.float32)
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        slot = tl.load(table + key // BLOCK_SIZE, key < stop, 0).to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE
        keys = layer + (slot[:, None] * KV_HEADS + head) * 2 * SIZE + channel
        stored = (key[:, None] < stop) & (channel < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys, stored, 0.0)), input_precision="ieee")
        distance = position + token - key[None, :]
        seen = (distance >= 0) & (distance < window) & (key[None, :] < stop)
        scores = tl.where(seen, scores * (1.4426950408889634 / SIZE**0.5), float("-inf"))  # in powers of 2
        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights, kept = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
        values = tl.load(keys + SIZE, stored, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * kept, input_precision="ieee")
        peak, total = new_peak, total * kept + tl.sum(weights, 1)[:, None]

    total = tl.maximum(total, 1e-30)
    if SPLIT:
        part = out + ((tile * QUERY_HEADS + query_head) * splits + split) * (SIZE + 1)
        tl.store(part + channel, sums / total, live & (channel < SIZE))
        tl.store(part + SIZE, peak + tl.log2(total), live)
    else:
        tl.store(out + own, sums / total, live & (channel < SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    splits: tl.int32,
    QUERY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    if tl.load(tiles + 4 * tile + 2) > 0:
        split, channel = tl.arange(0, MOST_SPLITS)[:, None], tl.arange(0, WIDTH)
        part = parts + ((tile * QUERY_HEADS + head) * splits + split) * (SIZE + 1)
        logs = tl.load(part + SIZE, split < splits, float("-inf"))
        weights = tl.exp2(logs - tl.max(logs))
        values = tl.load(part + channel[None, :], (split < splits) & (channel[None, :] < SIZE), 0.0)
        own = out + (tl.load(tiles + 4 * tile + 1) * QUERY_HEADS + head) * SIZE + channel
        tl.store(own, tl.sum(values * weights, 0) / tl.sum(weights), channel < SIZE)
