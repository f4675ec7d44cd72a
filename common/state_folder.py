"""Where kvbaton keeps files from one start to the next."""

import os
from pathlib import Path


def state_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "kvbaton")
