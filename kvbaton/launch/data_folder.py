"""The folder in which `serve` keeps stored responses from one start to the next."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.state_folder import state_folder

_RESPONSES = "responses-v1"  # Redis's append-only files. The keys in them have versions of their own.


def default_data_dir(port: int) -> Path:
    return state_folder() / str(port)


@contextmanager
def responses_folder(data_dir: Path) -> Iterator[Path]:
    """Only this user can enter it, and only one `serve` at a time can use it."""
    folder = data_dir / _RESPONSES
    with ExitStack() as stack:
        try:
            data_dir.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            folder.chmod(0o700)
            lock = os.open(folder / "serve.lock", os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another `kvbaton serve` uses {data_dir}. Give this one a --data-dir of its own."
            raise KvbatonError(message, Code.FAILED_PRECONDITION) from None
        except OSError as error:
            message = f"Cannot keep responses in {data_dir}: {error.strerror}. Give another --data-dir."
            raise KvbatonError(message, Code.FAILED_PRECONDITION) from None
        yield folder
