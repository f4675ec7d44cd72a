"""The input and output files of a batch. Each line of either is one JSON object."""

import fcntl
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from kvbaton.common.errors import KvbatonError, excerpt, one_of

Json = dict[str, Any]
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
ID_PREFIX = "batch_req_"
_RESULT_START = b'{"id": "' + ID_PREFIX.encode()


@dataclass(frozen=True)
class Line:
    """A request, or the reason why the line is not one."""

    id: str  # made from the line's text, so a later run knows its result even if the line has moved
    number: int
    custom_id: Any = None
    url: str = ""
    body: Json | None = None
    problem: str = ""


def read_lines(file: BinaryIO) -> Iterator[Line]:
    file.seek(0)
    copies, first_use = Counter[str](), dict[str, int]()
    for number, raw in enumerate(file, 1):
        if not (text := raw.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        copies[digest := blake2b(text, digest_size=12).hexdigest()] += 1
        id = f"{ID_PREFIX}{digest}_{copies[digest]}"
        try:
            request = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            cause = re.sub(r"line \d+ ", "", str(error))
            yield Line(id, number, problem=f"It is not valid JSON in UTF-8: {cause}.")
            continue
        custom_id = request.get("custom_id") if isinstance(request, dict) else None
        problem = _problem_of(request)
        if not problem and (first := first_use.setdefault(repr(custom_id), number)) != number:
            problem = f"Line {first} has the same custom_id. Give each request its own."
        yield (
            Line(id, number, custom_id, problem=problem)
            if problem
            else Line(id, number, custom_id, request["url"], request["body"])
        )


def _problem_of(request: Any) -> str:
    match request:
        case {"custom_id": str() | int(), "url": url, "body": dict()}:
            if url not in ROUTES:
                return f"Its url is {excerpt(url)}, not {one_of(ROUTES)}."
            return "" if str(request.get("method", "POST")).upper() == "POST" else "Its method must be POST."
    return 'It must have the form {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}.'


@dataclass
class Results:
    """The output file, to which each result is added as soon as it is there."""

    file: BinaryIO
    succeeded: set[str]  # the lines' ids

    def add(self, line: Line, response: Json | None, error: Json | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self.file.write(json.dumps(result).encode() + b"\n")
        self.file.flush()
        if not error:
            self.succeeded.add(line.id)


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    """Removes the errors of earlier runs, so that a line that is tried again still has one result."""
    with ExitStack() as files:
        _lock(file := files.enter_context(path.open("a+b")))
        succeeded, failed_numbers = _read_results(file)
        if failed_numbers:
            # A copy replaces the file in one step, so a kill loses no result. Both stay locked.
            target = path.resolve()
            (copy_path := target.with_name(f".{target.name}.new")).unlink(missing_ok=True)
            _lock(copy := files.enter_context(copy_path.open("xb")))
            shutil.copymode(target, copy_path)
            file.seek(0)
            copy.writelines(line for number, line in enumerate(file, 1) if number not in failed_numbers)
            copy.flush()
            os.fsync(copy.fileno())
            copy_path.replace(target)
        yield Results(copy if failed_numbers else file, succeeded)


def _lock(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise KvbatonError(f"Another `kvbaton batch` is writing to {file.name}.") from None


def _read_results(file: BinaryIO) -> tuple[set[str], set[int]]:
    """The ids of the successes, and the line numbers of the errors. Drops a last line that was cut off."""
    succeeded, failed_numbers = set[str](), set[int]()
    file.seek(0)
    for number, line in enumerate(file, 1):
        try:
            if not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)]):
                file.truncate(file.tell() - len(line))
            elif line.strip():
                if not str((result := json.loads(line))["id"]).startswith(ID_PREFIX):
                    raise ValueError
                if result["error"]:
                    failed_numbers.add(number)
                else:
                    succeeded.add(result["id"])
        except (ValueError, KeyError, TypeError):
            message = f"Line {number} of {file.name} is not a result of `kvbaton batch`."
            raise KvbatonError(f"{message} Name another output file.") from None
    return succeeded, failed_numbers
