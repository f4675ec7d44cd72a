import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat import RELEASES
from tests.compat.protos import PACKAGE, public_protos

# FILE also holds what only generated code sees: the name of a message, and the file that it is in.
CONFIG = json.dumps({"version": "v2", "breaking": {"use": ["FILE"]}})


def buf_breaking(folder, released, today):
    for side, texts in {"released": released, "today": today}.items():
        (folder / side / PACKAGE).mkdir(parents=True)
        for name, text in texts.items():
            (folder / side / PACKAGE / name).write_text(text)
    buf = Path(sys.executable).with_name("buf")
    command = [buf, "breaking", "--against", "../released", "--config", CONFIG]
    return subprocess.run(command, cwd=folder / "today", capture_output=True, text=True, check=False)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_released_protos_are_unbroken(release, tmp_path):
    released = {file.name: file.read_text() for file in release.glob("*.proto")}
    result = buf_breaking(tmp_path, released, public_protos())
    assert result.returncode == 0, result.stdout + result.stderr


def test_renaming_a_message_a_field_an_enum_value_or_an_rpc_is_a_break(tmp_path):
    names = ["RankInfo", "top_ids", "ROLE_PREFILL", "Drain"]
    renamed = public_protos()
    for name in names:
        renamed = {file: text.replace(name, f"{name}2") for file, text in renamed.items()}
    result = buf_breaking(tmp_path, public_protos(), renamed)
    assert result.returncode != 0
    assert [name for name in names if f'"{name}"' not in result.stdout] == []
