"""What tells the services of different meshes apart when they share a Redis and have no --mesh-name."""

import hashlib
import os

from kvbaton.common.model.files import ModelFiles, has_weights
from kvbaton.common.model.fingerprint import digest
from kvbaton.common.model.hub import is_commit
from kvbaton.common.settings import KeySettings
from kvbaton.protos.v1.router_pb2 import RouterStatus

NUM_SAMPLES, SAMPLE_BYTES = 256, 4096  # of each file of weights


def model_id(files: ModelFiles) -> str:
    """Names the weights without fetching or reading them whole, which a router does not do."""
    if files.folder.parent.name == "snapshots" and is_commit(files.folder.name):  # in the hub's cache
        return files.folder.name[:16]
    if not has_weights(files.folder):
        return digest(str(files.folder))
    samples = hashlib.sha256()
    for path in files.weights():
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, max(size // NUM_SAMPLES, SAMPLE_BYTES)):
                samples.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return samples.hexdigest()[:16]


def keys_digest(settings: KeySettings) -> str:
    return digest(sorted(settings.authenticator().tenants.values()))


def are_of_different_meshes(a: RouterStatus, b: RouterStatus) -> bool:
    """One mesh's routers may differ in their model, its name or their keys, but only in one at a time.

    That lets an operator change any of the three by replacing the routers one by one.
    """
    pairs = (a.model_ids[:1], b.model_ids[:1]), (a.model, b.model), (a.keys_digest, b.keys_digest)
    return sum(bool(ours and theirs and ours != theirs) for ours, theirs in pairs) > 1
