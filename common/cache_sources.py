"""Where a group may find a prompt's KV, and whose KV is precise enough for it."""

from typing import Literal, get_args

CacheSource = Literal["pool", "peer", "disk"]  # `Load` has the fields SOURCE_hit_tokens and SOURCE_hit_bytes
CACHE_SOURCES: tuple[CacheSource, ...] = get_args(CacheSource)


def is_as_precise(theirs: str, ours: str) -> bool:
    """Of two dtypes. Neither bfloat16 nor float16 is as precise as the other."""
    return theirs in (ours, "float32") or ours == "fp8"
