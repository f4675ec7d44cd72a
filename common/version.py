"""kvbaton's version: the release's number, and a digest of its source files.

The digest tells any two releases apart, in a wheel, an image or a checkout that was never installed. KV on
disk and a group's ranks rely on that.
"""

import hashlib
import os
from pathlib import Path

RELEASE = "0.3.0"  # the newest heading of CHANGELOG.md


def source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(package, followlinks=True):
        subfolders.sort()
        for name in sorted(name for name in names if name.endswith((".py", ".c", ".h"))):
            digest.update(name.encode() + Path(folder, name).read_bytes())
    return digest.hexdigest()[:10]


# Not resolved, because in a checkout the package's folders are symlinks. With the letter before it, pip never
# reads the digest as a number and drops its leading zeros.
VERSION = f"{RELEASE}+s{source_digest(Path(__file__).parents[1])}"
