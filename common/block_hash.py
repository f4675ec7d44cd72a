"""Names a KV block by its tokens and all that precede them, the same way in workers and routers."""

from array import array
from collections.abc import Container, Sequence
from hashlib import blake2b


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], block_size: int, salt: str = "") -> list[bytes]:
    """Appends a hash for each full block of `tokens` that `hashes` does not cover yet."""
    # Personalised, so that no salt can stand for a block of somebody else's prompt.
    root = blake2b(salt.encode(), digest_size=16, person=b"salt").digest()
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        content = array("i", tokens[start : start + block_size]).tobytes()
        # 128 bits: nobody can craft a prompt that collides with another's and reads its KV.
        hashes.append(blake2b(content, digest_size=16, key=hashes[-1] if hashes else root).digest())
    return hashes


def reusable_blocks(hashes: Sequence[bytes], cached: Container[bytes], tokens: int, block_size: int) -> int:
    """How many leading blocks are cached. The last token is always computed, for its logits."""
    most = (tokens - 1) // block_size
    return next((i for i in range(most) if hashes[i] not in cached), most)
