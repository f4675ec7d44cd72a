"""Records what the installed kvbaton offers and stores: PYTHON tests/compat/record_release.py NAME.

A file that the release's folder has already is left as it is.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import kvbaton  # before the checkout is on the path, where it would hide the installed one


def main(release):
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from tests.compat import FOLDER
    from tests.compat.protos import public_protos
    from tests.compat.records import record_all, record_events, record_responses
    from tests.compat.surface import surface
    from tests.support.mesh import Mesh
    from tests.support.tiny import write_model

    print(f"Recording {kvbaton.__file__}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # or `python -m kvbaton` would run the checkout
        os.environ["KVBATON_MESH_TOKEN"] = "recording"  # so that single routers can join the mesh
        model = write_model(Path(scratch, "model"), "llama3")
        # torch's kernels are slow enough for an answer to be cut off.
        flags = ["--remote-prefill", "always", "--kernels", "torch", "--kv-blocks", 512]
        with Mesh(model, *flags, "--liveness-timeout", 60) as mesh:
            lines, records = surface(mesh, Path(scratch, "root")), record_all(mesh, release)
            later = record_responses(mesh) | {"events": record_events(mesh)}
    texts = public_protos() | {"surface.txt": "".join(f"{line}\n" for line in sorted(lines))}
    texts["redis.json"] = readable(records) + "\n"
    texts["responses_and_events.json"] = readable(later) + "\n"
    (FOLDER / release).mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if not (file := FOLDER / release / name).exists():
            file.write_text(text)


def readable(found, depth=0):
    """JSON with a line for each key of the first three levels."""
    if not (isinstance(found, dict) and found) or depth == 3:
        return json.dumps(found)
    indent = "  " * depth
    lines = [f'{indent}  "{key}": {readable(inner, depth + 1)}' for key, inner in found.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
