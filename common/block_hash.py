"""Prefix cache hashes. A block's hash covers its tokens and all earlier ones, in workers and routers.

Tokens are hashed in units of 16, and a block has the hash of its last unit. So one pass over a prompt gives
its hashes for every block size.
"""

from array import array
from collections.abc import Container, Iterable, Sequence
from functools import partial
from hashlib import blake2b
from itertools import takewhile

from kvbaton.common.model.cache import CacheSpec, Part

UNIT = 16  # tokens. Every block size is a multiple of it.


def extend_hashes(
    hashes: list[bytes], tokens: Sequence[int], block_size: int, salt: str = "", adapter_digest: str = ""
) -> list[bytes]:
    """Appends a hash for each full block of `tokens` that `hashes` does not cover yet."""
    # `person` separates salt hashes from block hashes, so no salt can imitate another prompt's prefix.
    seed = partial(blake2b, salt.encode(), digest_size=16, person=b"salt", salt=adapter_digest.encode())
    last = hashes[-1] if hashes else seed().digest()
    content = array("i", tokens[len(hashes) * block_size : len(tokens) - len(tokens) % block_size]).tobytes()
    step = 4 * min(UNIT, block_size)  # bytes. Only tests have smaller blocks.
    for stop in range(step, len(content) + 1, step):
        # With 128 bits, nobody can craft a prompt that collides with another one and reads its KV.
        last = blake2b(last + content[stop - step : stop], digest_size=16).digest()
        if stop % (4 * block_size) == 0:
            hashes.append(last)
    return hashes


def for_block_size(unit_hashes: list[bytes], block_size: int) -> list[bytes]:
    return unit_hashes[block_size // UNIT - 1 :: block_size // UNIT]


def block_keys(part: Part, hashes: Iterable[bytes]) -> Iterable[bytes]:
    """What that part's blocks with these hashes are called in a prefix cache."""
    return (each + bytes([part.index]) for each in hashes) if part.index else hashes


def resumable_blocks(
    spec: CacheSpec, hashes: Sequence[bytes], cached: Container[bytes], block_size: int
) -> int:
    """The most leading blocks after which a sequence can go on: every part has all that it needs there.

    A missing block rules out each end from there to the one that was tried, so the next try ends before it.
    """
    count, checked_from = len(hashes), [-1] * len(spec.parts)
    while True:
        tried = count
        for part in spec.parts:
            if (first := part.first_block(count * block_size, block_size)) != checked_from[part.index]:
                found = takewhile(cached.__contains__, block_keys(part, hashes[first:count]))
                count, checked_from[part.index] = first + len(list(found)), first
        if spec.state:
            backwards = block_keys(spec.state, reversed(hashes[:count]))
            count -= len(list(takewhile(lambda key: key not in cached, backwards)))
        if count == tried:
            return count


def reusable_blocks(
    spec: CacheSpec, hashes: Sequence[bytes], cached: Container[bytes], tokens: int, block_size: int
) -> int:
    """`resumable_blocks` for a prompt. Its last token is always computed, for its logits."""
    return resumable_blocks(spec, hashes[: (tokens - 1) // block_size], cached, block_size)
