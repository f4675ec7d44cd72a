"""The package's version changes with its code, and the protocol's with the protocol."""

import hashlib
import re
from pathlib import Path

from packaging.version import Version

import kvbaton
from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.model.fingerprint import PROTOCOL
from kvbaton.common.version import RELEASE, source_digest
from kvbaton.protos.v1 import transfer_pb2, worker_pb2
from tests.compat import CHANGELOG

# After a change, raise PROTOCOL and add its line here.
PROTOCOLS = {
    "2": "abc70dbfbcd7f78a",
    "3": "2c9fe49da7609281",
    "4": "e4616ed2bb5f8972",
    "5": "8097b77a154472d2",
}


def test_the_protocols_version_is_raised_when_its_messages_or_the_block_hashes_change():
    parts = [module.DESCRIPTOR.serialized_pb for module in (worker_pb2, transfer_pb2)]
    parts += extend_hashes([], range(64), 32, "salt", "adapter")
    assert hashlib.sha256(b"".join(parts)).hexdigest()[:16] == PROTOCOLS[PROTOCOL]


def test_the_version_is_the_changelogs_newest_and_is_written_as_pip_writes_it():
    assert re.findall("^## (.+)", CHANGELOG.read_text(), re.MULTILINE)[0] == RELEASE
    assert (Version(kvbaton.__version__).public, str(Version(kvbaton.__version__))) == (
        RELEASE,
        kvbaton.__version__,
    )


def test_any_change_to_the_code_changes_the_version(tmp_path):
    digests = set()
    for name, text in [("a.py", "1"), ("a.py", "2"), ("kernels/a.c", "1"), ("kernels/a.h", "1")]:
        (path := Path(tmp_path, name)).parent.mkdir(exist_ok=True)
        path.write_text(text)
        digests.add(source_digest(tmp_path))
    (tmp_path / "a.pyc").write_text("built")
    assert (len(digests), source_digest(tmp_path) in digests) == (4, True)
